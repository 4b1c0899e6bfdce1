#include "config/flags/table.h"

#include <strings.h>

#include <algorithm>
#include <cmath>
#include <type_traits>

#include "base/error.h"
#include "base/os/environment.h"
#include "base/strings.h"

namespace megalith {
namespace {

// Python accepts 10_000, so launch scripts contain such numbers.
std::string without_digit_groups(std::string text) {
  if (!text.starts_with('_') && !text.ends_with('_')) std::erase(text, '_');
  return text;
}

void check_range(const std::string& flag, const std::string& text, double value, Range range) {
  if (value < range.least) refuse("{} {} is too small; the least is {}", flag, text, range.least);
  if (value > range.most) refuse("{} {} is too large; the most is {}", flag, text, range.most);
}

}  // namespace

std::string spelt(const std::string& flag, const Values& values) {
  std::string text = flag;
  for (const std::string& value : values) text += " " + shell_quoted(value);
  return text;
}

bool same_values(const Values& a, const Values& b) {
  return std::ranges::equal(a, b, [](const std::string& x, const std::string& y) {
    const auto number = parse_real(without_digit_groups(x));
    return x == y || (number && number == parse_real(without_digit_groups(y)));
  });
}

int64_t integer_value(const std::string& flag, const std::string& text, Range range) {
  const auto value = parse_integer(without_digit_groups(text));
  if (!value) refuse("{} takes a whole number, such as 100, and got '{}'", flag, text);
  check_range(flag, text, double(*value), range);
  return *value;
}

double real_value(const std::string& flag, const std::string& text, Range range) {
  const auto value = parse_real(without_digit_groups(text));
  if (!value) refuse("{} takes a number, such as 0.5 or 3e-4, and got '{}'", flag, text);
  check_range(flag, text, *value, range);
  return *value;
}

bool Flag::takes_paths() const {
  return name.ends_with("-path") || name.ends_with("config") || name == "--chat-template" ||
         std::ranges::count(words_of("FILE DIR PATH MODEL"), value_name) > 0;
}

Values Flag::with_home_expanded(Values values) const {
  const auto home = text_variable(current_environment(), "HOME");
  for (std::string& value : values) {
    if (home && takes_paths() && (value == "~" || value.starts_with("~/")))
      value.replace(0, 1, *home);
  }
  return values;
}

Flag& FlagAdder::add_custom(std::string name, Flag::Arity arity, std::string value_name,
                            std::string help, std::function<void(const Values&)> apply) {
  std::string topic = name;
  return table_.flags_.emplace_back(Flag{.name = std::move(name),
                                         .group = table_.group_,
                                         .value_name = std::move(value_name),
                                         .help = std::move(help),
                                         .arity = arity,
                                         .apply = std::move(apply),
                                         .stored = stored_,
                                         .topic = std::move(topic)});
}

Flag& FlagAdder::add(std::string name, bool& target, std::string help) {
  return add_custom(std::move(name), Flag::Arity::kSwitch, "", std::move(help),
                    [&target](const Values&) { target = true; });
}

Flag& FlagAdder::add(std::string name, std::string value_name, std::string& target,
                     std::string help) {
  // An empty value is nearly always an unset shell variable, and must not pass for "not given".
  const auto store = [&target, name](const Values& values) {
    if (values[0].empty()) refuse("{} got an empty value; is a shell variable unset?", name);
    target = values[0];
  };
  Flag& flag =
      add_custom(std::move(name), Flag::Arity::kOne, std::move(value_name), std::move(help), store);
  flag.current = [&target] { return target.empty() ? Values() : Values{target}; };
  return flag;
}

Flag& FlagAdder::add(std::string name, std::string value_name, Values& target, std::string help) {
  return add_custom(std::move(name), Flag::Arity::kList, std::move(value_name), std::move(help),
                    [&target](const Values& values) { target = values; });
}

template <typename Target>
Flag& FlagAdder::add(const std::string& name, Target& target, Range range, std::string help) {
  constexpr bool kInteger =
      std::is_same_v<Target, int64_t> || std::is_same_v<Target, std::optional<int64_t>>;
  if constexpr (std::is_arithmetic_v<Target>) help += fmt::format(" (default {})", target);
  const auto store = [&target, name, range](const Values& values) {
    if constexpr (kInteger) {
      target = integer_value(name, values[0], range);
    } else {
      target = real_value(name, values[0], range);
    }
  };
  Flag& flag = add_custom(name, Flag::Arity::kOne, kInteger ? "N" : "X", std::move(help), store);
  flag.current = [&target] {
    const std::optional value = target;
    return value ? Values{fmt::format("{}", *value)} : Values();
  };
  return flag;
}

template Flag& FlagAdder::add(const std::string&, int64_t&, Range, std::string);
template Flag& FlagAdder::add(const std::string&, double&, Range, std::string);
template Flag& FlagAdder::add(const std::string&, std::optional<int64_t>&, Range, std::string);
template Flag& FlagAdder::add(const std::string&, std::optional<double>&, Range, std::string);

Flag& FlagAdder::add_words(std::string name, const Values& words, std::string help,
                           std::function<void(size_t)> choose) {
  const auto store = [name, words, choose = std::move(choose)](const Values& values) {
    for (size_t i = 0; i < words.size(); ++i) {
      if (strcasecmp(words[i].c_str(), values[0].c_str()) == 0) return choose(i);
    }
    refuse("{} cannot be '{}'; choose from {}", name, values[0], join(words, ", "));
  };
  return add_custom(std::move(name), Flag::Arity::kOne, join(words, "|"), std::move(help), store);
}

void FlagTable::apply(const Settings& settings) const {
  for (const Flag& flag : flags_) {
    const auto given = settings.find(flag.name);
    if (given == settings.end()) continue;
    if (flag.arity >= Flag::Arity::kOne && given->second.empty()) {
      refuse("{} needs a value: {} {}", flag.name, flag.name, flag.value_name);
    }
    flag.apply(given->second);
  }
}

// "GB" is a power of ten. "GiB" is a power of two, and so is a bare "G", as in Slurm and Docker.
int64_t byte_value(const std::string& flag, const std::string& text) {
  const size_t end = text.find_last_of("0123456789.") + 1;
  std::string unit = lower_case(text.substr(end));
  std::erase(unit, ' ');
  const std::optional<double> number = parse_real(text.substr(0, end));
  double scale = unit.empty() || unit == "b" ? 1 : 0;
  for (int power = 1; const std::string prefix : {"k", "m", "g", "t"}) {
    if (unit == prefix + "b") scale = std::pow(1000, power);
    if (unit == prefix || unit == prefix + "i" || unit == prefix + "ib")
      scale = std::pow(1024, power);
    ++power;
  }
  // A small bare number is sure to have been meant in some larger unit.
  const double bytes = number.value_or(0) * scale;
  if (bytes < (unit.empty() ? 1 << 16 : 1) || bytes > 0x1p60) {
    refuse("{} takes a size with its unit, such as 80GiB, and was given '{}'", flag, text);
  }
  return int64_t(bytes);
}

}  // namespace megalith
