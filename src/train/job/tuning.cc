#include "train/job/tuning.h"

#include <fmt/chrono.h>

#include <bit>
#include <nlohmann/json.hpp>

#include "base/log.h"
#include "base/os/machine.h"
#include "base/strings.h"
#include "chat/chat_template.h"
#include "data/cache/data_cache.h"
#include "data/examples/show.h"

namespace megalith {
namespace {

constexpr int64_t kExamplesInAStep = 16, kValidations = 5, kFewSteps = 20;

// `text` is a config.json or a generation_config.json.
void add_end_token(std::string& text, const std::string& name, int32_t token) {
  Json config = parse_json(text, name);
  std::vector<int32_t> tokens = end_tokens_of(config);
  if (std::ranges::count(tokens, token) > 0) return;
  tokens.insert(tokens.begin(), token);
  config["eos_token_id"] = tokens.size() == 1 ? Json(token) : Json(tokens);
  text = dump_json(config, 2) + "\n";
}

}  // namespace

TuningSetup::TuningSetup(Job& job, bool adapts)
    : job_(job),
      adapts_(adapts),
      look_(preview_data(job.config.data, /*may_download=*/job.opens_data())) {
  RunConfig& config = job.config;
  // A run on examples stores its data kind, so a resumed run that stores none is on documents.
  const bool tunes = !job.resumes() && (adapts || (config.epochs && job.source));
  if (choose_kind(config.data, look_, tunes) == DataKind::kExamples) {
    assume("--data-kind", {"examples"});
    assume("--holdout", {"spread"});
    assumed_.clear();
    if (!config.data.paths.empty()) assume("--split", {"95,5,0"});
    if (!config.length.tokens) assume("--epochs", {"1"});
  }
  if (config.data.examples.has_preferences()) set_up_dpo();
  if (config.data.examples.has_prompts())
    grpo_.emplace(job, std::bind_front(&TuningSetup::assume, this));
  for (const std::string& flag : unused_data_flags(config.data)) {
    config.without_effect.push_back(flag);
  }
  if (has_examples() || adapts) {
    if (job.given.fp32 != Fp32::kSettled)
      assume(job.on_gpu() ? "--" + job.gpu_precision() : "--fp32", {});
  }
  // The stored template's file may be gone, but the checkpoint's tokenizer holds its text.
  if (std::string& chosen = config.data.examples.chat_template;
      chosen.starts_with('/') && !job.given.settings.contains("--chat-template")) {
    chosen.clear();
  }
}

void TuningSetup::set_up_dpo() {
  const RunConfig& config = job_.config;
  const ExampleRules& rules = config.data.examples;
  if (!job_.source && job_.opens_data())
    refuse("--objective dpo tunes a trained model; add --load MODEL");
  for (const auto& [flag, is_given] :
       {std::pair("--data-kind documents", !has_examples()),
        {"--train-on-prompt", rules.train_on_prompt},
        {"--examples-version 1", rules.version == 1},
        {"--completion-key", !rules.completion_key.empty()},
        {"--long-examples truncate", rules.long_examples == LongExamples::kTruncate}}) {
    if (is_given)
      refuse("{} does not go with --objective dpo, which compares two whole answers; leave it out",
             flag);
  }
  assume("--dpo-beta", {"0.1"});
  if (job_.source && job_.source->config().spec.lora.dropout > 0) assume("--lora-dropout", {"0"});
}

void TuningSetup::assume(const std::string& flag, const Values& values) {
  if (job_.assume(flag, values, "the defaults for tuning")) assumed_.push_back(spelt(flag, values));
}

// Lowering the loss scale from Megatron's 2^32 would skip more steps than a short run has.
void TuningSetup::choose_loss_scale() {
  const bool tunes = has_examples() || adapts_ || (job_.source && !job_.resumes());
  if (tunes && job_.config.precision.fp16 && !job_.config.static_loss_scale)
    assume("--initial-loss-scale", {"65536"});
}

int64_t TuningSetup::add_special_tokens() {
  const Values& tokens = job_.config.special_tokens;
  if (tokens.empty()) return 0;
  if (!job_.tokenizer && plans()) return std::ssize(tokens);
  if (!job_.tokenizer) refuse("--add-special-tokens needs a tokenizer; add --tokenizer-model");
  const int64_t before = job_.tokenizer->vocab_size();
  job_.tokenizer = with_special_tokens(*job_.tokenizer, tokens);
  for (const auto& [name, bytes] : job_.tokenizer->files()) job_.side_files[name] = bytes;
  const int64_t added = job_.tokenizer->vocab_size() - before;
  if (added > 0 && job_.resumes()) {
    refuse("--add-special-tokens would change the model of a run that goes on; add --finetune");
  }
  info("special tokens: {}; new ids: {}", join(tokens, " "), added);
  return added;
}

void TuningSetup::open_encoder(std::span<const int32_t> end_tokens) {
  const ExampleRules& rules = job_.config.data.examples;
  encoder_.emplace(job_.tokenizer.get(), rules, end_tokens);
  const bool asks_date = encoder_->chat() && encoder_->chat()->mentions("strftime_now");
  if (!asks_date || !rules.template_date.empty()) return;
  // The date is stored, because every rank and every resumed run must render the same text.
  const std::string today = fmt::format("{:%Y-%m-%d}", fmt::localtime(std::time(nullptr)));
  assume("--chat-template-date", {job_.world.gather(today)[0]});
  encoder_.emplace(job_.tokenizer.get(), rules, end_tokens);
}

// Only a real run writes under --save, and a plan writes nothing.
void TuningSetup::open_cache() {
  const RunConfig& config = job_.config;
  const bool trains = job_.purpose == Job::Purpose::kTrain;
  World& world = trains ? job_.world : alone();
  if (!config.data.cache_folder.empty() || config.save.empty()) {
    cache_.emplace(config.data.cache_folder, /*writes=*/!plans(), world);
  } else {
    cache_.emplace(fs::path(config.save) / kCacheName, /*writes=*/trains, world);
  }
}

void TuningSetup::prune_cache() const {
  if (!cache_ || !job_.config.data.cache_folder.empty()) return;
  cache_->prune();
  if (job_.destination) job_.destination->keep_private(kCacheName);
}

void TuningSetup::read(int64_t vocab_size, int64_t context, std::span<const int32_t> end_tokens) {
  if (!has_examples()) return;
  const RunConfig& config = job_.config;
  try {
    if (plans() && !look_.seen) refuse("they are not here");
    open_encoder(end_tokens);
    if (grpo_)
      return within_memory(config.data,
                           [&] { notes_ = grpo_->read(*encoder_, vocab_size, context); });
    open_cache();
    within_memory(config.data, [&] {
      const int threads = choose_threads(config.common.threads).count;
      pack(read_examples(config.data, {*encoder_, *cache_, vocab_size, threads}), context);
    });
  } catch (const Error& error) {
    if (!plans()) throw;
    if (grpo_) grpo_->choose_lengths({}, context);
    if (config.sequence_length && (config.global_batch || config.micro_batch)) return;
    info("the plan could not read the examples ({}), so a run may choose another length and batch",
         error.what());
  }
}

void TuningSetup::pack(ExampleSplits splits, int64_t context) {
  RunConfig& config = job_.config;
  if (splits.lists[0].refs.empty()) {
    refuse("there are no training examples; give them a larger share of --split, or {}",
           kSplitFlags[0]);
  }
  notes_ = splits.notes;
  job_.sample_prompt = notes_.sample_prompt;
  job_.unread_fields = notes_.unread_fields;
  job_.chats = notes_.has_messages && encoder_->chat();

  const ExampleRules& rules = config.data.examples;
  const LayoutFlags& layout = config.layout;
  if (!config.sequence_length) {
    const int64_t parts = layout.sequence_parallel || layout.overlap ? layout.tensor : 1;
    const int64_t grain =
        config.fp8.gradient_type ? config.fp8.settings.length_multiple(parts) : parts;
    const int64_t fitting =
        length_for(splits, {.most = context, .packs = !rules.no_packing, .on_gpu = job_.on_gpu()});
    const int64_t length = std::min(round_up(fitting, grain), context / grain * grain);
    assume("--seq-length", {std::to_string(std::max<int64_t>(length, 1))});
  }
  for (size_t k = 0; k < 3; ++k) {
    if (splits.lists[k].refs.empty()) continue;
    auto packed = std::make_shared<PackedExamples>(std::move(splits.lists[k]),
                                                   *config.sequence_length, rules);
    // It is no error if all of the few rows that --split holds out are too long. It is an error for
    // a file that the user named.
    if (k == 0 || config.data.paths.empty()) packed->require_some(kSplitNames[k]);
    if (!plans()) packed->report(kSplitNames[k]);
    if (packed->rows() > 0) job_.examples[k] = std::move(packed);
  }
  const int64_t rows = job_.examples[0]->rows();
  config.epoch = {.samples = rows, .ends_with_a_step = true};

  if (config.micro_batch || !config.batch_ramp.empty()) return;
  const int64_t wanted = kExamplesInAStep * rows / std::ssize(job_.examples[0]->examples().refs);
  const int64_t data_ranks =
      std::max<int64_t>(1, job_.world.size() / (layout.tensor * layout.pipeline));
  const auto batch = int64_t(std::bit_floor(uint64_t(std::clamp<int64_t>(wanted, 1, rows))));
  assume("--global-batch-size", {std::to_string(round_up(batch, data_ranks))});
}

std::optional<int32_t> TuningSetup::end_of_turn() const {
  if (!job_.chats || encoder_->chat()->stop_ids().empty()) return std::nullopt;
  return encoder_->chat()->stop_ids().at(0);
}

void TuningSetup::finish_defaults() {
  if (has_examples()) {
    assume("--lr", {fmt::format("{}", job_.recipe.lr.peak)});
    const int64_t interval = ceil_div(job_.recipe.iterations, kValidations);
    if (job_.examples[1] || (grpo_ && grpo_->has_validation()))
      assume("--eval-interval", {std::to_string(std::clamp<int64_t>(interval, 10, 1000))});
  }
  if (!assumed_.empty()) info("defaults for tuning: {}", join(assumed_, " "));
}

std::string TuningSetup::validation_digest() const {
  if (grpo_ && job_.validation) return static_cast<const PromptSet&>(*job_.validation).digest();
  if (!job_.examples[1]) return {};
  const ExampleList& list = job_.examples[1]->examples();
  std::set<std::string> files;
  for (const ExampleRef& ref : list.refs) files.insert(list.files[ref.file]->notes().digest);
  return FileDigest::of(join(Values(files.begin(), files.end()), " ")).xxh3;
}

void TuningSetup::serve_examples() {
  const RunConfig& config = job_.config;
  const Recipe& recipe = job_.recipe;
  const PackedExamples& train = *job_.examples[0];
  job_.train = train.serve({.batch = recipe.batch.increment ? 1 : recipe.batch.full,
                            .seed = recipe.seed,
                            .on_gpu = job_.on_gpu()});
  job_.train_size = train.describe();
  job_.data_digest = notes_.digest;

  const auto hold_out = [&](const auto& examples, int64_t& samples) {
    samples = examples ? examples->rows() : 0;
    if (config.eval_iterations) {
      samples = std::min(samples,
                         std::min<int64_t>(*config.eval_iterations, 1 << 24) * recipe.batch.full);
    }
    return samples > 0 ? examples->serve({.most_rows = samples, .on_gpu = job_.on_gpu()}) : nullptr;
  };
  job_.validation = hold_out(job_.examples[1], job_.validation_samples);
  job_.test = hold_out(job_.examples[2], job_.test_samples);
  if (!job_.examples[1]) info("validation data: none");

  if (config.data.examples.version == 1) {
    info("this run reads its rows as release 0.1.0 did, so that it keeps its samples");
  }
  info("an example, with [[ ]] around what counts: {}",
       marked_text(train.examples().read(train.examples().refs[0]), job_.tokenizer.get(),
                   Detail::kBrief));
}

void TuningSetup::serve() {
  const RunConfig& config = job_.config;
  const Recipe& recipe = job_.recipe;
  if (job_.chats && !job_.resumes() && !encoder_->chat()->chat_template().traits().answer_end) {
    refuse(
        "the chat template ends an answer with no special token, so the model could not learn to "
        "stop; if the tokenizer lacks its marks, name them with --add-special-tokens, or else "
        "give another --chat-template");
  }
  if (notes_.has_messages) info("format: {}", encoder_->describe());
  grpo_ ? grpo_->serve(*encoder_) : serve_examples();
  const double epochs = double(recipe.iterations) * double(recipe.batch.full) /
                        double(job_.train->samples_per_epoch());
  if (!config.epochs) info("the run makes {:.3g} passes over the examples", epochs);
  if (config.epochs && recipe.iterations < kFewSteps) {
    warn_of("doubtful-setting",
            "the run has only {}, and under {} teach a model little; raise --epochs, lower "
            "--global-batch-size, or add examples",
            count_of(recipe.iterations, "step"), kFewSteps);
  }

  if (encoder_->chat() && !config.data.examples.chat_template.empty()) {
    auto files = encoder_->chat()->files();
    for (const auto& [name, bytes] : job_.tokenizer->files()) job_.side_files.erase(name);
    job_.side_files.merge(files);
  }
  if (job_.chats && !encoder_->chat()->stop_ids().empty())
    end_generation_at(encoder_->chat()->stop_ids()[0]);
  if ((notes_.has_text || (notes_.has_messages && !job_.chats)) && encoder_->end_of_text())
    end_generation_at(*encoder_->end_of_text());
}

void TuningSetup::end_generation_at(int32_t token) {
  ModelConfig& model = job_.model;
  const std::string name = "generation_config.json";
  const bool known = std::ranges::count(model.end_tokens, token) > 0;
  add_end_token(model.text, "config.json", token);
  if (!known) model.end_tokens.push_back(token);
  // An adapter's folder has no config.json to hold the end token.
  if (!known) job_.side_files.emplace(name, dump_json({{"eos_token_id", model.end_tokens}}, 2));
  if (job_.side_files.contains(name)) add_end_token(job_.side_files[name], name, token);
}

}  // namespace megalith
