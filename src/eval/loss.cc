#include "eval/loss.h"

#include <numeric>

#include "base/log.h"
#include "base/os/machine.h"
#include "base/progress.h"
#include "base/strings.h"
#include "checkpoint/dmc.h"
#include "checkpoint/loaded_model.h"
#include "checkpoint/precision.h"
#include "checkpoint/reshard/shard_loader.h"
#include "config/recipe.h"
#include "config/run_config.h"
#include "data/data_kind.h"
#include "data/examples/packing.h"
#include "model/self_check.h"

namespace megalith {
namespace {

struct EvalData {
  std::unique_ptr<Dataset> samples;
  int64_t length = 0;
};

EvalData open_examples(const EvalConfig& config, const Checkpoint& checkpoint, Split split,
                       const Tokenizer* tokenizer, bool on_gpu) {
  // Without a backward pass a long row costs little, and dropping long examples would bias the
  // loss.
  constexpr int64_t kModest = 8192;
  const ModelConfig& model = checkpoint.config();
  const ExampleRules& rules = config.data.examples;
  const ExampleEncoder encoder(tokenizer, rules, model.end_tokens);
  ExampleCache cache(config.data.cache_folder, /*writes=*/true, alone());
  EvalData data;
  within_memory(config.data, [&] {
    const int threads = choose_threads(config.common.threads).count;
    ExampleSplits splits = read_examples(config.data, {encoder, cache, model.spec.vocab, threads});
    const auto k = size_t(split);
    if (splits.lists[k].refs.empty()) {
      refuse("there are no {} examples; give them a larger share of --split, or {}", kSplitNames[k],
             kSplitFlags[k]);
    }
    data.length =
        config.sequence_length
            ? sequence_length_for(model.spec, config.sequence_length)
            : length_for(splits, {model.spec.max_positions, kModest, !rules.no_packing, on_gpu});
    const PackedExamples examples(std::move(splits.lists[k]), data.length, rules);
    examples.require_some("evaluation");
    examples.report("evaluation");
    if (splits.notes.has_messages) info("format: {}", encoder.describe());
    data.samples = examples.serve({.on_gpu = on_gpu});
  });
  return data;
}

EvalData open_data(EvalConfig& config, const Checkpoint& checkpoint, bool on_gpu) {
  const ModelSpec& spec = checkpoint.config().spec;
  const int64_t length = sequence_length_for(spec, config.sequence_length);
  DataConfig& data = config.data;
  const Split split = config.split();
  const auto tokenizer = needs_tokenizer(data)
                             ? open_tokenizer(config.tokenizer, checkpoint.tokenizer_nearby())
                             : nullptr;
  if (checkpoint.manifest() && !data.marks)
    data.marks = stored_document_marks(checkpoint.manifest()->settings);
  data.marks = choose_marks(data.marks, config.tokenizer.type);
  data.kind = choose_kind(data, preview_data(data), /*prefers_examples=*/false);
  if (const Values unused = unused_data_flags(data); !unused.empty())
    info("no effect here: {}", join(unused, ", "));
  if (data.kind == DataKind::kExamples)
    return open_examples(config, checkpoint, split, tokenizer.get(), on_gpu);

  settle_document_rules(data.documents, tokenizer.get(), checkpoint.config().end_tokens,
                        spec.learned_positions);
  const Corpus corpus(data, {.sequence_length = length,
                             .vocab_size = spec.vocab,
                             .tokenizer = tokenizer.get(),
                             .threads = choose_threads(config.common.threads).count});
  std::unique_ptr<Dataset> samples = corpus.in_order(split);
  info("data: {}, in windows of {}", corpus.describe(split), length);
  return {std::move(samples), length};
}

Evaluation score_in_steps(const Checkpoint& checkpoint, Backend& backend, DType type,
                          const EvalData& data, bool packed, int64_t batch, int64_t samples) {
  const ModelSpec& spec = checkpoint.config().spec;
  const ModelOptions options{.type = type, .positions = data.length};
  const StepShape shape{.sequence_length = data.length,
                        .micro_batch = batch,
                        .global_batch = batch,
                        .packed = packed};
  Workspace dry;
  {
    const Model model(spec, options, dry);
    StepRunner runner(model, shape);
    runner.queue_loss();
    const TensorShardLoader room_to_load(model.params());
  }
  check_device(backend, spec, type,
               [&](const Model& model) { make_self_check_runner(model, shape).queue_loss(); });
  Workspace workspace(backend, dry, "use --bf16, or lower --micro-batch-size or --seq-length");
  const Model model(spec, options, workspace);
  checkpoint.load_weights(model);
  StepRunner runner(model, shape);
  return evaluate(runner, *data.samples, 0, samples).value();
}

// Each document of a sample starts with an empty cache, as attention never crosses documents.
Evaluation score_through_cache(Decoder& decoder, const EvalData& data, int64_t samples) {
  std::vector<int32_t> tokens(data.length), labels(tokens), positions(tokens), first_key(tokens);
  std::vector<float> weights(data.length);
  KvCache& cache = decoder.cache();
  Progress progress("evaluating samples", samples);
  Compression compression;
  double sum = 0, counted = 0;
  const auto score = [&](int64_t first, int64_t end) {
    while (end > first && weights[end - 1] == 0) --end;  // Padding.
    for (int64_t count = 0; first < end; first += count) {
      count = std::min(end - first, decoder.max_tokens());
      if (!cache.reserve(0, count))
        refuse("the cache does not fit; use --bf16, or lower --seq-length");
      const auto part = [&](const auto& all) { return std::span(all).subspan(first, count); };
      sum += decoder.score({0, part(tokens), part(positions)}, part(labels), part(weights));
    }
    compression += cache.compression(0);
    cache.rewind(0, 0);
  };
  for (int64_t index = 0; index < samples; progress.update(++index)) {
    data.samples->read(index, {tokens, labels, positions, first_key, weights});
    counted = std::accumulate(weights.begin(), weights.end(), counted);
    for (int64_t t = 1; t <= data.length; ++t) {
      if (t == data.length || first_key[t] != first_key[t - 1]) score(first_key[t - 1], t);
    }
  }
  report(compression);
  return {sum / counted, std::llround(counted), compression.by_layer(), compression.overall()};
}

}  // namespace

Evaluation evaluate_loss(EvalConfig config, const Checkpoint& checkpoint, Backend& backend) {
  const std::optional<Dmc> dmc = choose_dmc(config.dmc, checkpoint, config.load);
  const EvalData data = open_data(config, checkpoint, backend.is_gpu());
  const int64_t batch = config.micro_batch.value_or(usual_micro_batch(data.length));
  const int64_t all = data.samples->samples_per_epoch();
  const int64_t samples =
      std::min(all, std::min(ceil_div(all, batch), config.iterations.value_or(all)) * batch);

  const DType type = config.precision.type();
  Evaluation result;
  if (dmc) {
    LoadedModel model(checkpoint, backend, type, {.positions = data.length, .dmc = dmc});
    result = score_through_cache(model.decoder(), data, samples);
  } else {
    warn_of_precision(checkpoint, type);
    result =
        score_in_steps(checkpoint, backend, type, data, packs_rows(config.data), batch, samples);
  }
  if (!std::isfinite(result.loss)) {
    throw Error(Status::kFailed, cause::kNonFiniteLoss,
                fmt::format("the loss of {} is {}; {}", config.load, result.loss,
                            type == DType::kF16 ? "fp16 may be too narrow for it, so try --bf16"
                                                : "its weights are damaged"));
  }
  return result;
}

}  // namespace megalith
