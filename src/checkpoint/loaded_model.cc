#include "checkpoint/loaded_model.h"

#include "base/log.h"
#include "base/strings.h"
#include "checkpoint/precision.h"
#include "checkpoint/reshard/shard_loader.h"
#include "model/self_check.h"

namespace megalith {
namespace {

DType stored_type(const Weights& weights) {
  const auto size = [](const LazyTensor& values) { return values.shape().size(); };
  return std::ranges::max_element(weights, {}, size)->type();
}

void dry_run(const ModelSpec& spec, const ModelOptions& options, const CacheOptions& cache,
             Workspace& dry) {
  const Model model(spec, options, dry);
  Decoder(model, cache).dry_run();
  const TensorShardLoader room_to_load(model.params());
}

}  // namespace

LoadedModel::LoadedModel(const Checkpoint& checkpoint, Backend& backend, std::optional<DType> type,
                         CacheOptions cache)
    : table_(table_of(checkpoint.config().spec)),
      weights_(checkpoint.weights(table_)),
      type_(type.value_or(backend.is_gpu() ? stored_type(weights_) : DType::kF32)),
      mapped_weights_(weights_, table_, type_, backend) {
  warn_of_precision(checkpoint, type_);
  const ModelSpec& spec = checkpoint.config().spec;
  const ModelOptions options{.type = type_,
                             .positions = cache.positions,
                             .grows = true,
                             .mapped = mapped_weights_.tensors()};
  check_device(backend, spec, type_,
               [&](const Model& model) { decode_miniature(model, cache.dmc); });

  // A dry run with a cache of one token shows how much memory everything else takes.
  Workspace least(Workspace::Notes::kNone);
  const int64_t one_token = PageLayout(spec).least_size() * size_of(type_);
  CacheOptions smallest = cache;
  smallest.bytes = one_token;
  dry_run(spec, options, smallest, least);
  const int64_t free = backend.free_bytes(),
                mapped = mapped_weights_.mapped_bytes() + mapped_weights_.copied_bytes();
  if (mapped_weights_.copied_bytes() > free) {
    throw Error(
        Status::kRefused, cause::kHostOom,
        fmt::format("the weights need {} of memory and only {} is free; use a smaller model",
                    human_bytes(mapped), human_bytes(free)));
  }
  if (mapped > free) {
    warn_of("slow",
            "the weights take {} and only {} is free, so every token will wait for the disk",
            human_bytes(mapped), human_bytes(free));
  }
  // A model that does not fit loses nothing more by leaving some memory to the cache.
  const int64_t spare =
      (mapped > free ? (free - mapped_weights_.copied_bytes()) / 4 : free - mapped) -
      least.peaks().device();
  if (!cache.bytes) cache.bytes = one_token + std::max<int64_t>(0, spare / 5 * 4);

  Workspace dry;
  dry_run(spec, options, cache, dry);
  workspace_ = std::make_unique<Workspace>(
      backend, dry, "lower --cache-size or --batch-size, or use 16 bits or a smaller model");
  model_ = std::make_unique<Model>(spec, options, *workspace_);
  load_weights(weights_, *model_);
  mapped_weights_.load();
  decoder_ = std::make_unique<Decoder>(*model_, cache);
  if (backend.is_gpu()) decoder_->cache().check_last_pages(*model_);
  info("weights: {} in {}{}, of which {} mapped from the files; computing in {}",
       human_bytes(mapped + model_->params().bytes().weights), spec.four_bit ? "4 bits and " : "",
       name_of(mapped > 0 ? stored_type(weights_) : type_),
       human_bytes(mapped_weights_.mapped_bytes()), name_of(type_));
}

}  // namespace megalith
