#include "infer/reward.h"

#include <re2/re2.h>

#include <cmath>

#include "base/error.h"
#include "base/strings.h"
#include "chat/chat.h"
#include "infer/reward_program.h"

namespace megalith {
namespace {

// A reward of 1 or 0.
class Check final : public Reward {
 public:
  explicit Check(std::function<bool(const Completion&)> passes) : passes_(std::move(passes)) {}

  void submit(std::span<const Completion> completions) override {
    scores_.resize(completions.size());
    std::ranges::transform(completions, scores_.begin(), passes_);
  }
  std::optional<std::vector<float>> scores() override { return scores_; }

 private:
  std::function<bool(const Completion&)> passes_;
  std::vector<float> scores_;
};

std::string_view after_reasoning(std::string_view text) {
  const size_t end = text.rfind(kThinkClose);
  return trimmed(end == text.npos ? text : text.substr(end + kThinkClose.size()));
}

std::optional<std::string_view> last_boxed(std::string_view text) {
  constexpr std::string_view kBoxed = "\\boxed{";
  const size_t at = text.rfind(kBoxed);
  if (at == text.npos) return std::nullopt;
  text.remove_prefix(at + kBoxed.size());
  size_t end = 0;
  for (int64_t depth = 1; end < text.size(); ++end) {
    depth += (text[end] == '{') - (text[end] == '}');
    if (depth == 0) break;
  }
  return text.substr(0, end);
}

// Spells LaTeX's fractions and commas, and Unicode's minus sign, as plain text does.
std::string plainly(std::string_view written) {
  static const RE2 kFraction(R"(\\[dt]?frac(?:\{(-?[\d.,]+)\}|(\d))(?:\{([\d.,]+)\}|(\d)))",
                             RE2::Latin1);
  static const RE2 kComma(R"(\{,\}|,\\!)", RE2::Latin1), kMinus(R"(\xE2\x88\x92)", RE2::Latin1);
  std::string text(written);
  RE2::GlobalReplace(&text, kMinus, "-");
  RE2::GlobalReplace(&text, kComma, ",");
  RE2::GlobalReplace(&text, kFraction,
                     R"($\1\2/\3\4)");  // The $ keeps it apart from a digit before it.
  return text;
}

// The groups are a sign before any dollar sign, one after it, a numerator and a denominator.
std::string number_syntax() {
  return fmt::format(R"((-)?(?:\\?\$)*(-)?{0}(?:/{0})?)",
                     R"(((?:\d{1,3}(?:,\d{3})+\b|\d+)(?:\.\d+)?(?:[eE][-+]?\d+\b)?|\B\.\d+))");
}

// Whether it is one number, perhaps after "x =" or before a unit.
bool is_one_number(std::string_view text) {
  static const RE2 kAlone(
      R"([\s$]*(?:\w\s*=\s*)?)" + number_syntax() +
          R"((?:[\s$.]|\\?%|\\[ ,!]|\^\{?\\circ\}?|\\(?:text|mbox)\{[^{}\d]*\}|\s[a-zA-Z]{2,})*)",
      RE2::Latin1);
  return RE2::FullMatch(plainly(text), kAlone);
}

double value_of(re2::StringPiece written) {
  std::string digits = "0" + std::string(written);
  std::erase(digits, ',');
  return parse_real(digits).value_or(NAN);
}

bool has_same_number(const Completion& completion) {
  const double wanted = final_number(after_reasoning(completion.answer)).value_or(NAN);
  const double given = final_number(after_reasoning(completion.text)).value_or(NAN);
  return std::abs(given - wanted) <= 1e-15 * std::abs(wanted);
}

std::shared_ptr<const RE2> compile(const RewardSpec& spec) {
  RE2::Options options;
  options.set_log_errors(false);
  options.set_dot_nl(true);
  auto pattern = std::make_shared<const RE2>(spec.text, options);
  if (spec.text.empty() || !pattern->ok()) {
    refuse("{} is no regular expression that RE2 takes ({}); mend it, or use a program of your own",
           spec.flag(), spec.text.empty() ? "it is empty" : pattern->error());
  }
  return pattern;
}

}  // namespace

std::optional<double> final_number(std::string_view written) {
  static const RE2 kNumber(number_syntax(), RE2::Latin1);
  const std::optional<std::string_view> boxed = last_boxed(written);
  if (boxed && !is_one_number(*boxed)) return std::nullopt;
  const std::string text = plainly(boxed.value_or(written));
  std::optional<double> last;
  std::array<re2::StringPiece, 5> found;
  for (size_t at = 0;
       kNumber.Match(text, at, text.size(), RE2::UNANCHORED, found.data(), found.size());) {
    const size_t start = found[0].data() - text.data();
    at = start + found[0].size();
    // In "10-3" the sign is a subtraction or a dash.
    const bool follows_term =
        start > 0 && (std::isalnum(uint8_t(text[start - 1])) || text[start - 1] == ')');
    const bool is_negative = (!found[1].empty() && !follows_term) != !found[2].empty();
    last =
        (is_negative ? -1 : 1) * value_of(found[3]) / (found[4].empty() ? 1 : value_of(found[4]));
  }
  return last && std::isfinite(*last) ? last : std::nullopt;
}

void check_answer(const RewardSpec& spec, std::string_view answer) {
  if (!spec.needs_answer()) return;
  answer = after_reasoning(answer);
  if (answer.empty())
    refuse(
        "{} needs an answer, and the row has no text or number under a usual name; name its field "
        "with --completion-key",
        spec.flag());
  if (spec.kind != RewardSpec::kFinalNumber) return;
  // The last number of a worked solution is its answer. That of "2x+1" or of "2 or 3" is not.
  static const RE2 kWorked(R"(####|\b[a-zA-Z]{2,} [a-zA-Z]{2,}\b)", RE2::Latin1);
  const std::optional<std::string_view> boxed = last_boxed(answer);
  const std::string_view part = boxed.value_or(answer);
  if (final_number(answer) &&
      (boxed || is_one_number(answer) || RE2::PartialMatch(std::string(answer), kWorked)))
    return;
  refuse(
      "{} needs an answer that ends in a plain number, and it is \"{:.80}\"; remove such rows, or "
      "use --reward exact-match or a program of your own",
      spec.flag(), on_one_line(std::string(part)));
}

void check_reward(const RewardSpec& spec) {
  if (spec.kind == RewardSpec::kPattern) compile(spec);
  if (spec.kind == RewardSpec::kProgram) find_reward_program(spec);
}

Completion completion_of(const Tokenizer& tokenizer, const PromptRow& prompt,
                         std::span<const int32_t> ids, bool is_truncated) {
  std::vector<int32_t> words(ids.begin(), ids.end() - !is_truncated);
  // Rewards must be able to tell reasoning from the answer, even where its marks are special.
  std::erase_if(words, [&](int32_t id) {
    return tokenizer.is_special(id) && tokenizer.decode({&id, 1}) != kThinkOpen &&
           tokenizer.decode({&id, 1}) != kThinkClose;
  });
  return {tokenizer.decode(prompt.ids),
          tokenizer.decode(words),
          ids,
          is_truncated,
          prompt.answer,
          prompt.json};
}

std::unique_ptr<Reward> open_reward(const RewardSpec& spec, double timeout) {
  switch (spec.kind) {
    case RewardSpec::kExactMatch:
      return std::make_unique<Check>([](const Completion& completion) {
        return after_reasoning(completion.text) == after_reasoning(completion.answer);
      });
    case RewardSpec::kFinalNumber:
      return std::make_unique<Check>(has_same_number);
    case RewardSpec::kPattern:
      return std::make_unique<Check>([pattern = compile(spec)](const Completion& completion) {
        return RE2::PartialMatch(completion.text, *pattern);
      });
    default:
      return start_reward_program(spec, timeout);
  }
}

}  // namespace megalith
