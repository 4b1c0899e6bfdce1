#include "infer/generate.h"

#include "base/log.h"
#include "base/progress.h"
#include "base/strings.h"
#include "checkpoint/dmc.h"
#include "checkpoint/loaded_model.h"
#include "infer/incremental_detokenizer.h"

namespace megalith {
namespace {

constexpr int64_t kAnswerTokens = 1024, kContinuationTokens = 128;

int64_t max_new_tokens(const GenerateConfig& config, const Prompt& prompt) {
  if (!config.max_length)
    return config.max_new_tokens.value_or(prompt.asks ? kAnswerTokens : kContinuationTokens);
  if (std::ssize(prompt.ids) >= *config.max_length) {
    refuse(
        "{} has {} tokens, and generation_config.json has a \"max_length\" of {}; give "
        "--max-new-tokens",
        prompt.name, prompt.ids.size(), *config.max_length);
  }
  return *config.max_length - std::ssize(prompt.ids);
}

class Generator {
 public:
  Generator(const GenerateConfig& config, const PromptEncoder& prompt_encoder, int64_t context,
            Decoder& decoder, const Listener& listener)
      : config_(config),
        prompt_encoder_(prompt_encoder),
        context_(context),
        cache_(decoder.cache()),
        engine_(decoder),
        listener_(listener) {}

  // Returns the text generated for the last prompt.
  std::string answer(std::span<const Prompt> prompts) {
    for (const Prompt& prompt : prompts) engine_.submit(add(prompt).request);
    while (!engine_.is_idle()) engine_.step();
    std::string text = std::move(answers_.back().result.text);
    answers_.clear();
    delivered_ = 0;
    return text;
  }

  void report() const {
    const auto& [prompt, decoding] = engine_.throughput();
    info("prompt: {} tokens at {:.1f} a second; decoding: {} tokens at {:.1f} a second; cache: {}",
         human_count(prompt.tokens), prompt.per_second(), human_count(decoding.tokens),
         decoding.per_second(), human_bytes(cache_.peak_bytes()));
    if (cache_.merges()) megalith::report(compression_);
  }

 private:
  struct Answer {
    const Prompt& prompt;
    IncrementalDetokenizer detokenizer;
    Request request;
    Generation result;
    Stopwatch clock;  // From its first token.
    std::optional<size_t> shown;
    bool ended = false;
  };

  Answer& add(const Prompt& prompt) {
    if (!cache_.merges() && cache_.blocks_for(std::ssize(prompt.ids)) * cache_.block_bytes() >
                                cache_.capacity_bytes()) {
      refuse_too_long(prompt);
    }
    const std::span<const int32_t> before = prompt.asks ? std::span<const int32_t>() : prompt.ids;
    Answer& answer = answers_.emplace_back(
        Answer{.prompt = prompt,
               .detokenizer = {prompt_encoder_.tokenizer(), before, config_.stops},
               .result = {.prompt_tokens = std::ssize(prompt.ids), .row = prompt.row}});
    answer.request = {
        prompt.ids,
        config_.sampling,
        {.seed = uint32_t(config_.seed), .site = started_++},
        [&](int32_t drawn, ConstTensor) { return step(answer, drawn); },
        [&](Ending ending, const Compression& compression) { end(answer, ending, compression); }};
    return answer;
  }

  [[noreturn]] void refuse_too_long(const Prompt& prompt) const {
    refuse("the cache of {} is too small for {}, of {} tokens; raise --cache-size, {}or shorten it",
           human_bytes(cache_.capacity_bytes()), prompt.name, prompt.ids.size(),
           config_.precision.bf16 || config_.precision.fp16 ? "" : "use --bf16, ");
  }

  std::optional<Finish> take(Answer& answer, int32_t id) const {
    answer.result.tokens.push_back(id);
    if (!config_.ignore_end &&
        std::ranges::count(prompt_encoder_.end_tokens(answer.prompt), id) > 0) {
      return Finish::kEndToken;
    }
    answer.request.ids.push_back(id);
    if (!answer.detokenizer.add(id)) return Finish::kStopString;
    if (std::ssize(answer.result.tokens) == max_new_tokens(config_, answer.prompt)) {
      return Finish::kLength;
    }
    // The last new token is never fed back, so it needs no position.
    if (std::ssize(answer.request.ids) > context_) return Finish::kContext;
    return std::nullopt;
  }

  bool step(Answer& answer, int32_t drawn) {
    if (answer.result.tokens.empty()) answer.clock = {};
    const auto finish = take(answer, drawn);
    if (finish) answer.result.finish = *finish;
    if (&answer == &answers_[delivered_]) show(answer);
    return !finish;
  }

  void show(Answer& answer) const {
    if (!answer.shown) listener_.show(answer.prompt.echo);
    listener_.show(answer.detokenizer.text().substr(answer.shown.value_or(0)));
    answer.shown = answer.detokenizer.text().size();
  }

  void end(Answer& answer, Ending ending, const Compression& compression) {
    Generation& result = answer.result;
    if (ending == Ending::kNotFinite) fail_on_logits();
    if (result.tokens.empty()) refuse_too_long(answer.prompt);
    if (ending == Ending::kCacheFull) result.finish = Finish::kCache;
    answer.detokenizer.finish();
    answer.ended = true;
    result.text = answer.detokenizer.text();
    result.compression = compression;
    // The first token comes from the prefill pass. If it is the only one, the speed is that pass's.
    const auto decoded = double(result.tokens.size() - 1);
    result.tokens_per_second =
        decoded > 0 ? decoded / answer.clock.seconds()
                    : engine_.throughput().prompt.per_second() / double(result.prompt_tokens);
    compression_ += compression;
    while (delivered_ < answers_.size() && answers_[delivered_].ended)
      deliver(answers_[delivered_++]);
  }

  void deliver(Answer& answer) {
    Generation& result = answer.result;
    result.throughput = engine_.throughput();
    result.cache_bytes = cache_.peak_bytes();
    show(answer);
    listener_.done(result);
    const std::string text =
        answers_.size() > 1 ? "the text after " + answer.prompt.name : "the text";
    if (result.finish == Finish::kContext)
      warn_of("text-cut", "{} stopped at the end of the model's context", text);
    if (result.finish == Finish::kCache) {
      warn_of("text-cut", "{} stopped because the cache of {} is full; raise --cache-size", text,
              human_bytes(cache_.capacity_bytes()));
    }
    if (result.finish == Finish::kLength && answer.prompt.asks && !config_.max_new_tokens) {
      warn_of("text-cut", "{} stopped at {} tokens; raise --max-new-tokens", text,
              result.tokens.size());
    }
  }

  const GenerateConfig& config_;
  const PromptEncoder& prompt_encoder_;
  int64_t context_;
  KvCache& cache_;
  Engine engine_;
  const Listener& listener_;
  std::deque<Answer> answers_;
  size_t delivered_ = 0;  // The answer at this index is the one being streamed.
  uint32_t started_ = 0;
  Compression compression_;
};

// When the turns fill the context, the oldest are forgotten.
void converse(Generator& generator, PromptEncoder& prompt_encoder, const GenerateConfig& config,
              int64_t context, const Listener& listener) {
  const int64_t max_prompt_tokens =
      context - std::min(config.max_new_tokens.value_or(kAnswerTokens), context / 4);
  std::vector<ChatMessage> turns;
  while (const auto line = listener.read_user_turn()) {
    std::vector<ChatMessage> kept = turns;
    kept.push_back({"user", *line});
    Prompt prompt = prompt_encoder.ask({kept}, "this turn");
    while (std::ssize(prompt.ids) > max_prompt_tokens && kept.size() > 1) {
      kept.erase(kept.begin(), kept.begin() + 2);
      prompt = prompt_encoder.ask({kept}, "this turn");
    }
    if (std::ssize(prompt.ids) > context) {
      warn_of("text-cut",
              "this turn has {} tokens and the model's context is {}; say it more briefly",
              prompt.ids.size(), context);
      continue;
    }
    if (kept.size() <= turns.size()) {
      warn_of("text-cut", "the context is full, so the oldest {} turns are forgotten",
              turns.size() + 1 - kept.size());
    }
    prompt_encoder.check(prompt);
    turns = std::move(kept);
    turns.push_back({"assistant", generator.answer({&prompt, 1})});
  }
}

}  // namespace

void generate(const GenerateConfig& config, Backend& backend, const Listener& listener) {
  generate(config, Checkpoint(config.load, HubFiles::kModel, config.base_model), backend, listener);
}

void generate(const GenerateConfig& config, const Checkpoint& checkpoint, Backend& backend,
              const Listener& listener) {
  const ModelSpec& spec = checkpoint.config().spec;
  info("model: {}: {}", checkpoint.folder().string(), describe(spec));
  const std::optional<Dmc> dmc = choose_dmc(config.dmc, checkpoint, config.load);
  PromptEncoder prompt_encoder(config.prompt, config.tokenizer, checkpoint);
  const std::vector<Prompt> prompts = prompt_encoder.read();
  listener.has_tokenizer();
  if (prompts.empty())
    // Fails before the model loads.
    prompt_encoder.ask({{ChatMessage{"user", "Hello"}}}, "a turn");

  int64_t longest = prompts.empty() ? spec.max_positions : 0;
  for (const Prompt& prompt : prompts) {
    longest = std::max(longest, std::ssize(prompt.ids) + max_new_tokens(config, prompt) - 1);
  }
  LoadedModel model(checkpoint, backend, config.precision.given(),
                    {.slots = std::clamp<int64_t>(std::ssize(prompts), 1, config.batch_size),
                     .positions = std::min(longest, spec.max_positions),
                     .bytes = config.cache_bytes,
                     .dmc = dmc});
  listener.has_weights(dmc.has_value());
  Generator generator(config, prompt_encoder, spec.max_positions, model.decoder(), listener);
  if (prompts.empty()) {
    const int64_t context = std::min(spec.max_positions, config.max_length.value_or(INT64_MAX) - 1);
    converse(generator, prompt_encoder, config, context, listener);
  } else {
    generator.answer(prompts);
  }
  generator.report();
}

}  // namespace megalith
