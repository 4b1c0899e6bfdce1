#include "infer/generate.h"

#include <fmt/format.h>

#include <numeric>

#include "base/progress.h"
#include "base/strings.h"
#include "checkpoint/load.h"
#include "infer/decoder.h"
#include "model/self_check.h"

namespace megalith {
namespace {

std::vector<int32_t> prompt_ids(const GenerateConfig& config, const Tokenizer* tokenizer,
                                const ModelSpec& spec) {
  std::vector<int32_t> ids = config.prompt_tokens;
  if (config.prompt) {
    if (!tokenizer) {
      refuse("{} has no tokenizer; name one with --tokenizer-model, or use --prompt-tokens",
             config.load);
    }
    ids = tokenizer->encode_prompt(*config.prompt);
    // An empty prompt asks for the start of a document, which is what follows an end.
    if (const auto end = tokenizer->end_of_document(); ids.empty() && end) ids.push_back(*end);
  }
  if (ids.empty()) refuse("the prompt is empty; give --prompt some text");
  if (const int32_t id = std::ranges::max(ids); id >= spec.vocab) {
    refuse(
        "the prompt has the id {}, past the model's vocabulary of {}; use the model's own "
        "tokenizer",
        id, spec.vocab);
  }
  if (std::ssize(ids) > spec.max_positions) {
    refuse("the prompt has {} tokens and the model's context is {}; shorten it", ids.size(),
           spec.max_positions);
  }
  return ids;
}

}  // namespace

int32_t sample(std::span<const float> logits, double temperature, double uniform) {
  if (!std::ranges::all_of(logits, [](float logit) { return std::isfinite(logit); })) {
    throw Error(
        Status::kFailed, cause::kNonFiniteLoss,
        "the model's logits are not finite; its weights are damaged, or too large for --fp16");
  }
  const auto best = std::ranges::max_element(logits);
  if (temperature == 0) return int32_t(best - logits.begin());
  std::vector<double> running;
  running.reserve(logits.size());
  double total = 0;
  for (const float logit : logits)
    running.push_back(total += std::exp((logit - *best) / temperature));
  return int32_t(std::ranges::upper_bound(running, uniform * total) - running.begin());
}

Generation generate(const GenerateConfig& config, Backend& backend,
                    const std::function<void(std::string_view)>& show) {
  const Checkpoint checkpoint(config.load);
  const ModelSpec& spec = checkpoint.config().spec;
  const auto tokenizer = open_tokenizer(config.tokenizer, checkpoint.tokenizer_folder());
  std::vector<int32_t> ids = prompt_ids(config, tokenizer.get(), spec);
  std::vector<int32_t> ends = checkpoint.config().end_tokens;
  if (const auto end = tokenizer ? tokenizer->end_of_document() : std::nullopt)
    ends.push_back(*end);

  // The last new token is never fed back, so it needs no position.
  const int64_t most = std::min(config.max_new_tokens, spec.max_positions - std::ssize(ids) + 1);
  const ModelOptions options{.type = config.precision.type(),
                             .positions = std::ssize(ids) + most - 1};
  check_device(backend, spec, options.type, [](const Model& model) {
    std::vector<int32_t> tokens(kMiniatureLength - 1);
    std::iota(tokens.begin(), tokens.end(), 0);
    Decoder decoder(model, kMiniatureLength);
    decoder.feed(tokens);
    decoder.feed(std::span(tokens).first(1));
  });
  Workspace dry;
  Decoder::rehearse(spec, options, dry);
  Workspace workspace(backend, dry, "use --bf16, or lower --max-new-tokens");
  const Model model(spec, options, workspace);
  checkpoint.load_weights(model);
  Decoder decoder(model, options.positions);

  // A token's text depends on what precedes it, so it is what the whole text grows by.
  const auto spell = [&] {
    return tokenizer ? tokenizer->decode(ids) : fmt::format("{}", fmt::join(ids, " "));
  };
  const size_t prompt_bytes = whole_characters(spell());
  show(config.prompt.value_or(spell().substr(0, prompt_bytes)));

  Generation result;
  std::span<const float> logits = decoder.feed(ids);
  const Stopwatch clock;
  bool ended = false;
  while (true) {
    const RandomKey key{.seed = uint32_t(config.seed), .step = uint32_t(result.tokens.size())};
    const int32_t id = sample(logits, config.temperature, uniform(draw(key, 0, 0, 0)[0]));
    result.tokens.push_back(id);
    ended = std::ranges::count(ends, id) > 0;
    if (ended) break;
    ids.push_back(id);
    const std::string text = spell();
    const size_t shown = prompt_bytes + result.text.size(), whole = whole_characters(text);
    if (whole > shown) {
      show(std::string_view(text).substr(shown, whole - shown));
      result.text += text.substr(shown, whole - shown);
    }
    if (std::ssize(result.tokens) == most) break;
    logits = decoder.feed(std::span(&id, 1));
  }
  result.tokens_per_second = double(result.tokens.size()) / clock.seconds();
  result.filled_context = !ended && most < config.max_new_tokens;
  return result;
}

}  // namespace megalith
