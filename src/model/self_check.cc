#include "model/self_check.h"

#include <numeric>

#include "backend/cross_check.h"
#include "base/log.h"
#include "base/progress.h"
#include "model/cache/decoder.h"
#include "params/initializer.h"

namespace megalith {
namespace {

// Sizes that are not a multiple of 8 take other kernels, so the miniature keeps the remainder.
LayerSpec shrunk(LayerSpec layer, int64_t multiple) {
  if (layer.has_mlp()) layer.mlp.hidden_size = 128 + layer.mlp.hidden_size % 8;
  if (std::optional<ExpertsSpec>& experts = layer.experts) {
    experts->count = std::min<int64_t>(experts->count, 8);
    experts->top_k = std::min<int64_t>(experts->top_k, 3);
    experts->hidden_size = round_up(32, multiple) + experts->hidden_size % 8;
    if (Scoring& scoring = experts->scoring; scoring.groups > 0) {
      experts->count = 8;
      std::tie(scoring.groups, scoring.top_groups, scoring.group_best) = std::tuple(4, 2, 2);
    }
  }
  Heads& heads = layer.attention.heads;
  const int64_t kv = std::lcm(2, multiple / std::gcd(multiple, heads.size));
  heads = {heads.group() > 1 ? 2 * kv : kv, kv, heads.size};
  if (std::optional<LatentSpec>& latent = layer.attention.latent) {
    heads.query = heads.kv = std::lcm(kv, multiple / std::gcd(multiple, latent->head.value));
    latent->kv_rank = round_up(32, multiple) + latent->kv_rank % 8;
    if (latent->query_rank > 0)
      latent->query_rank = round_up(48, multiple) + latent->query_rank % 8;
  }
  if (layer.attention.window > 0) layer.attention.window = kMiniatureLength / 4;
  if (std::optional<DeltaNetSpec>& net = layer.delta_net) {
    net->value_heads = std::lcm(2, multiple);
    net->key_heads = net->value_heads / 2;
  }
  return layer;
}

// It has one layer of each kind, or two if some layers are in FP8 and some are not.
ModelSpec miniature(const ModelSpec& whole, int64_t multiple, bool twice) {
  ModelSpec spec = whole;
  spec.vocab = 250;
  if (spec.padding_token) spec.padding_token = 0;
  spec.max_positions = kMiniatureLength;
  spec.hidden_size = round_up(64, multiple) + spec.hidden_size % 8;
  spec.blocks.clear();
  spec.lora.sites.clear();
  if (spec.four_bit) spec.four_bit = FourBitSpec();
  std::vector<int64_t> kind_of;
  for (const LayerSpec& original : whole.blocks) {
    LayerSpec layer = shrunk(original, multiple);
    if (std::optional<int64_t>& source = layer.attention.kv_source) source = kind_of[*source];
    const int64_t kind = std::ranges::find(spec.blocks, layer) - spec.blocks.begin();
    if (kind == spec.layers()) spec.blocks.push_back(layer);
    kind_of.push_back(kind);
  }
  const int64_t kinds = spec.layers();
  for (int64_t kind = 0; twice && kind < kinds; ++kind) spec.blocks.push_back(spec.blocks[kind]);
  for (int64_t layer = 0; layer < spec.layers(); ++layer) {
    const std::string original =
        block_prefix(std::ranges::find(kind_of, layer % kinds) - kind_of.begin());
    for (const std::string& site : whole.lora.sites) {
      if (site.starts_with(original))
        spec.lora.sites.insert(block_prefix(layer) + site.substr(original.size()));
    }
  }
  spec.lora.rank = std::min<int64_t>(spec.lora.rank, 64);
  for (std::vector<int32_t>* ids : {&spec.lora.tokens.embedding, &spec.lora.tokens.head}) {
    if (!ids->empty()) *ids = {1, 2, 5};
  }
  return spec;
}

}  // namespace

void decode_miniature(const Model& model, std::optional<Dmc> dmc) {
  if (dmc) dmc->offset = 0;  // So that random weights merge.
  Decoder decoder(model, {.slots = 2, .positions = kMiniatureLength, .dmc = dmc, .max_labels = 1});
  std::vector<int32_t> ids(kMiniatureLength - 1);
  std::iota(ids.begin(), ids.end(), 0);
  const std::span<const int32_t> tokens = ids;
  for (const auto& feeds : {std::vector<DecodeInput>{{0, tokens}},
                            std::vector<DecodeInput>{{0, tokens.first(1)}, {1, tokens.last(9)}}}) {
    for (const DecodeInput& feed : feeds)
      decoder.cache().reserve(feed.slot, std::ssize(feed.tokens));
    // Few tokens are left to sample from, so that rounding is very unlikely to change the choice.
    const Sampling sampling{.repetition_penalty = 1.2, .top_k = 5, .top_p = 0.7};
    decoder.run(feeds, std::vector(feeds.size(), SamplingInput{sampling, tokens, 0.6F}), /*top=*/1);
  }
}

void check_device(Backend& backend, const ModelSpec& spec, DType type,
                  const std::function<void(const Model&)>& use, std::optional<Fp8Settings> fp8) {
  if (!backend.is_gpu()) return;
  const bool is_mixed = fp8 && fp8->first_bf16_layers + fp8->last_bf16_layers > 0;
  const ModelSpec small = miniature(spec,
                                    fp8             ? fp8->multiple()
                                    : spec.four_bit ? FourBitRow::kGroup
                                                    : 1,
                                    is_mixed);
  if (fp8) {
    fp8->first_bf16_layers = is_mixed ? small.layers() / 2 : 0;
    fp8->last_bf16_layers = 0;
  }
  const Stopwatch clock;
  cross_check(backend, type, [&](Backend& subject) {
    int64_t ample = 0;
    for (const LayerSpec& layer : small.blocks)
      ample += ceil_div(linears_of(small, layer)[0].out(), 1024) * (16 << 20);
    Workspace workspace(subject, {ample, ample, ample, ample}, "stop the other jobs on it");
    // Large weights, so that attention is far from uniform and its faults show.
    const Model model(small,
                      {.type = type,
                       .fp8 = fp8,
                       .positions = kMiniatureLength,
                       .trainable = true,
                       .init_std = 0.12},
                      workspace);
    ParamInitializer(model.params()).initialise(1);
    use(model);
  });
  info("the GPU agrees with the CPU on this run's operations ({:.1f} s)", clock.seconds());
}

}  // namespace megalith
