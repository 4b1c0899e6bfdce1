#include "train/evaluate.h"

#include <numeric>

#include "base/log.h"
#include "base/os/machine.h"
#include "base/progress.h"
#include "base/strings.h"
#include "checkpoint/dmc.h"
#include "checkpoint/loaded_model.h"
#include "checkpoint/reshard/shard_loader.h"
#include "config/recipe.h"
#include "config/run_config.h"
#include "data/data_kind.h"
#include "data/examples/packing.h"
#include "model/self_check.h"

namespace megalith {

std::optional<Evaluation> evaluate(StepRunner& runner, const Dataset& data, int64_t first,
                                   int64_t count) {
  Progress progress("evaluating samples", count);
  double sum = 0, tokens = 0;
  Evaluation all;
  for (int64_t done = 0; done < count; done += runner.shape().global_batch) {
    runner.load_batch(data, first + done, std::min(runner.shape().global_batch, count - done));
    runner.queue_loss();
    const StepResult result = runner.finish();
    if (runner.consensus().signal()) return std::nullopt;
    sum += result.loss * result.tokens;
    tokens += result.tokens;
    const auto add = [&](double& mean, double value) {
      if (result.tokens > 0) mean += (value - mean) * result.tokens / tokens;
    };
    if (done == 0) all = {.accuracy = result.accuracy, .metrics = result.metrics};
    if (all.accuracy) add(*all.accuracy, result.accuracy.value());
    for (size_t i = 0; i < all.metrics.size(); ++i)
      add(all.metrics[i].value, result.metrics[i].value);
    progress.update(std::min(count, done + runner.shape().global_batch));
  }
  all.loss = sum / tokens;
  all.tokens = std::llround(tokens);
  return all;
}

namespace {

// Splits every row into documents of uneven lengths, from a single token up.
class SplitRows final : public Dataset {
 public:
  explicit SplitRows(std::unique_ptr<Dataset> rows) : rows_(std::move(rows)) {}

  int64_t size() const override { return rows_->size(); }
  int64_t samples_per_epoch() const override { return rows_->samples_per_epoch(); }
  void read(int64_t index, const Sample& sample) const override {
    rows_->read(index, sample);
    for (int32_t t = 0, start = 0; t < std::ssize(sample.tokens); ++t) {
      if (t > 2 * start + index) start = t;
      sample.first_key[t] = start;
    }
    // Short answers, whose difference leaves DPO's sigmoid far from 0 and 1.
    if (sample.pairs) sample.pairs->push_back({.chosen = 1, .rejected = 3, .end = 5});
  }

 private:
  std::unique_ptr<Dataset> rows_;
};

}  // namespace

StepRunner make_self_check_runner(const Model& model, const StepShape& job) {
  constexpr int64_t kSamples = 2;
  // Rows that do not fill cuDNN's tiles take other kernels, so the miniature's rows fill them only
  // if the job's do.
  const int64_t length = kMiniatureLength / (job.sequence_length % kMiniatureLength == 0 ? 1 : 2);
  const Corpus mock({.mock = true}, {.sequence_length = length, .vocab_size = model.spec().vocab});
  std::unique_ptr<Dataset> rows = mock.shuffled(Split::kTrain, kSamples);
  if (job.packed) rows = std::make_unique<SplitRows>(std::move(rows));
  StepRunner runner(model, {.sequence_length = length,
                            .micro_batch = kSamples,
                            .global_batch = kSamples,
                            .dpo_beta = job.dpo_beta,
                            .temperature = job.temperature});
  // The scale keeps fp16 gradients clear of the subnormals.
  runner.load_batch(*rows, 0, kSamples, /*loss_scale=*/256);
  return runner;
}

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

// Reads the data with the settings of the run that tuned the model, unless flags override them.
void follow_run(DataConfig& data, const Settings& stored) {
  const auto value = [&](const char* flag) {
    return stored.contains(flag) ? join(stored.at(flag), " ") : "";
  };
  if (value("--data-kind") != "examples" || data.kind == DataKind::kDocuments) return;
  if (!preview_data(data).only_rows) return;
  Values taken;
  if (!std::exchange(data.kind, DataKind::kExamples)) taken.emplace_back("--data-kind examples");
  ExampleRules& rules = data.examples;
  // A template that the run named was saved in the checkpoint's tokenizer.
  if (rules.chat_template.empty() && value("--chat-template") == "none")
    taken.push_back("--chat-template " + (rules.chat_template = "none"));
  if (stored.contains("--train-on-prompt") && !std::exchange(rules.train_on_prompt, true))
    taken.emplace_back("--train-on-prompt");

  const auto follow = [&](const char* flag, std::string& own) {
    if (own.empty() && stored.contains(flag)) taken.push_back(spelt(flag, {own = value(flag)}));
  };
  follow("--chat-template-date", rules.template_date);
  if (rules.chat_template != "none") follow("--chat-template-kwargs", rules.template_variables);
  if (rules.ignored_fields.empty() && stored.contains("--ignore-fields"))
    taken.push_back(spelt("--ignore-fields", rules.ignored_fields = stored.at("--ignore-fields")));
  // The same --split must hold out the same rows.
  if (!rules.holdout && value("--holdout") == "tail") {
    rules.holdout = Holdout::kTail;
    taken.emplace_back("--holdout tail");
  }

  DataConfig keyed = data;
  keyed.examples.prompt_key = value("--prompt-key");
  keyed.examples.completion_key = value("--completion-key");
  keyed.examples.messages_key = value("--messages-key");
  if (rules.prompt_key.empty() && rules.completion_key.empty() && rules.messages_key.empty() &&
      preview_data(keyed).has_answers) {
    follow("--prompt-key", rules.prompt_key);
    follow("--completion-key", rules.completion_key);
    follow("--messages-key", rules.messages_key);
  }
  if (!taken.empty()) info("from the checkpoint: {}", join(taken, " "));
}

EvalData open_data(EvalConfig& config, const Checkpoint& checkpoint, bool on_gpu) {
  const ModelSpec& spec = checkpoint.config().spec;
  const int64_t length = sequence_length_for(spec, config.sequence_length);
  // With no --split, all of --data-path counts.
  DataConfig& data = config.data;
  if (data.split.empty() && !data.paths.empty()) data.split = "0,1,0";
  const bool only_test = data.valid_paths.empty() && !data.test_paths.empty();
  const Split split = only_test ? Split::kTest : Split::kValid;
  const auto tokenizer = needs_tokenizer(data)
                             ? open_tokenizer(config.tokenizer, checkpoint.tokenizer_nearby())
                             : nullptr;
  if (checkpoint.manifest()) follow_run(data, upgraded_settings(checkpoint.manifest()->settings));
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

Evaluation evaluate_model(EvalConfig config, Backend& backend) {
  const Checkpoint checkpoint(config.load, HubFiles::kModel, config.base_model);
  info("model: {}: {}", checkpoint.folder().string(), describe(checkpoint.config().spec));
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
