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

  std::vector<float> score(std::span<const Completion> completions) override {
    std::vector<float> scores(completions.size());
    std::ranges::transform(completions, scores.begin(), passes_);
    return scores;
  }

 private:
  std::function<bool(const Completion&)> passes_;
};

std::string_view after_reasoning(std::string_view text) {
  const size_t end = text.rfind(kThinkClose);
  return trimmed(end == text.npos ? text : text.substr(end + kThinkClose.size()));
}

std::string_view last_boxed(std::string_view text) {
  constexpr std::string_view kBoxed = "\\boxed{";
  const size_t at = text.rfind(kBoxed);
  if (at == text.npos) return text;
  text.remove_prefix(at + kBoxed.size());
  size_t end = 0;
  for (int64_t depth = 1; end < text.size(); ++end) {
    if ((depth += (text[end] == '{') - (text[end] == '}')) == 0) break;
  }
  return text.substr(0, end);
}

// Its groups are a minus sign, and then the two parts of a LaTeX fraction or of a plain number.
const RE2& number_pattern() {
  const auto pattern = [] {
    const std::string digits = R"(((?:\d{1,3}(?:(?:,|\{,\}|,\\!)\d{3})+\b|\d+)(?:\.\d+)?|\B\.\d+))";
    return fmt::format(
        R"((-|\xE2\x88\x92)?(?:\\?\$)?(?:\\[dt]?frac\{{{0}\}}\{{{0}\}}|{0}(?:/{0})?))", digits);
  };
  static const RE2 kNumber(pattern(), RE2::Latin1);
  return kNumber;
}

double value_of(re2::StringPiece written) {
  std::string digits = "0";
  std::ranges::copy_if(written, std::back_inserter(digits),
                       [](char c) { return c == '.' || (c >= '0' && c <= '9'); });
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

std::optional<double> final_number(std::string_view text) {
  text = last_boxed(text);
  std::optional<double> last;
  std::array<re2::StringPiece, 6> found;
  for (size_t at = 0; number_pattern().Match({text.data(), text.size()}, at, text.size(),
                                             RE2::UNANCHORED, found.data(), found.size());) {
    const size_t start = found[0].data() - text.data();
    at = start + found[0].size();
    // In "10-3" the sign is a subtraction or a dash.
    const bool follows_term =
        start > 0 && (std::isalnum(uint8_t(text[start - 1])) || text[start - 1] == ')');
    const size_t first = found[2].empty() ? 4 : 2;
    last = value_of(found[first]) / (found[first + 1].empty() ? 1 : value_of(found[first + 1])) *
           (found[1].empty() || follows_term ? 1 : -1);
  }
  return last && std::isfinite(*last) ? last : std::nullopt;
}

void check_answer(const RewardSpec& spec, std::string_view answer) {
  if (!spec.needs_answer()) return;
  answer = after_reasoning(answer);
  if (answer.empty())
    refuse("{} needs an answer, and the row has none; name its field with --completion-key",
           spec.flag());
  if (spec.kind != RewardSpec::kFinalNumber) return;
  // The last number of "2\sqrt{3}" or "x^2" is not the answer. That of a sentence is.
  const std::string_view part = trimmed(last_boxed(answer));
  const bool is_formula =
      (part != answer || words_of(part).size() == 1) &&
      RE2::PartialMatch(std::string(part), R"(sqrt|\\pi|\^[^\\]|\d\s*[-+:;]\s*\d|,\s|\de[-+]?\d)");
  if (final_number(answer) && !is_formula) return;
  refuse(
      "{} needs an answer that ends in a plain number, and it is \"{:.80}\"; remove such rows, or "
      "use --reward exact-match or a program of your own",
      spec.flag(), on_one_line(std::string(part)));
}

void check_reward(const RewardSpec& spec) {
  if (spec.kind == RewardSpec::kPattern) compile(spec);
  if (spec.kind == RewardSpec::kProgram) find_reward_program(spec);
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
