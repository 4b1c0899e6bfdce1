// Flags as a table: the command line, --help and a checkpoint's stored settings all read it.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <limits>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace megalith {

// The flags that were given, keyed by their main names. A switch has no values.
using Values = std::vector<std::string>;
using Settings = std::map<std::string, Values>;

// The inclusive range of numbers that a flag accepts.
struct Range {
  double least = 0;
  double most = std::numeric_limits<double>::infinity();
};
inline constexpr Range kAny;
inline constexpr Range kCount{.least = 0, .most = 0x1p53};
inline constexpr Range kPositive{.least = 1, .most = 0x1p53};
inline constexpr Range kSize{.least = 1, .most = 1 << 24};  // Products of two cannot overflow.
inline constexpr Range kFraction{.least = 0, .most = 1};

struct Flag {
  enum class Arity { kSwitch, kOptional, kOne, kList };

  std::string name;
  std::vector<std::string> aliases;
  std::string group;
  std::string value_name;
  std::string help;
  Arity arity = Arity::kOne;
  std::function<void(const Values&)> apply;
  // For numbers, choices and text: returns the variable's current value, if it has one.
  std::function<Values()> current;
  // Whether a checkpoint stores the value, or the default, for a resume. Every training flag must
  // set this.
  std::optional<bool> stored;
  std::string topic;     // Shared by flags that set the same thing in different ways.
  bool repeats = false;  // Each use appends a value; otherwise the last use wins.

  bool takes_paths() const;
  // Expands a leading "~" in paths. No shell has done so in `--save=~/out` or in a job file.
  Values with_home_expanded(Values values) const;

  Flag& alias(std::string other) {
    aliases.push_back(std::move(other));
    return *this;
  }
};

class FlagTable;

// Adds flags to a table. Each add() binds one to a variable, which must outlive the table.
class FlagAdder {
 public:
  FlagAdder(FlagTable& table, std::optional<bool> stored) : table_(table), stored_(stored) {}
  FlagAdder(const FlagAdder&) = delete;

  Flag& add(std::string name, bool& target, std::string help);
  Flag& add(std::string name, std::string value_name, std::string& target, std::string help);
  Flag& add(std::string name, std::string value_name, Values& target, std::string help);
  // Target is int64_t or double, or an optional of one.
  template <typename Target>
  Flag& add(const std::string& name, Target& target, Range range, std::string help);

  // One of a few words, in any case.
  template <typename Target, typename Value>
  Flag& add_choice(const std::string& name, Target& target,
                   const std::vector<std::pair<std::string, Value>>& choices,
                   const std::string& help) {
    Values words;
    for (const auto& choice : choices) words.push_back(choice.first);
    Flag& flag =
        add_words(name, words, help, [&target, choices](size_t i) { target = choices[i].second; });
    flag.current = [&target, choices] {
      for (const auto& [word, value] : choices) {
        if (target == value) return Values{word};
      }
      return Values();
    };
    return flag;
  }

  Flag& add_custom(std::string name, Flag::Arity arity, std::string value_name, std::string help,
                   std::function<void(const Values&)> apply);

 private:
  Flag& add_words(std::string name, const Values& words, std::string help,
                  std::function<void(size_t)> choose);

  FlagTable& table_;
  std::optional<bool> stored_;
};

// All the flags of one command, in the order of its --help.
class FlagTable : public FlagAdder {
 public:
  FlagTable() : FlagAdder(*this, std::nullopt) {}

  // The heading in --help of the flags that follow.
  void begin_group(std::string title) { group_ = std::move(title); }

  // Training flags are added through one of these. A resumed run takes `stored` flags from its
  // checkpoint, while `unstored` flags apply to one invocation.
  FlagAdder stored{*this, true}, unstored{*this, false};

  // Stores the values in their variables, in the table's order.
  void apply(const Settings& settings) const;

  const std::deque<Flag>& flags() const { return flags_; }

  // Called for a flag that is not in the table. It may throw a more helpful error than "unknown
  // flag".
  std::function<void(const std::string& name)> on_unknown;
  // The list flag that receives config files given as positional arguments.
  std::string takes_configs;

 private:
  friend FlagAdder;

  std::deque<Flag> flags_;
  std::string group_;
};

// "--flag value", as it would be typed.
std::string spelt(const std::string& flag, const Values& values);

// Compares element by element, and treats equal numbers such as "1e3" and "1000" as the same.
bool same_values(const Values& a, const Values& b);

// One of `flag`'s values as a number, or a refusal that names the flag.
int64_t integer_value(const std::string& flag, const std::string& text, Range range);
double real_value(const std::string& flag, const std::string& text, Range range);
int64_t byte_value(const std::string& flag, const std::string& text);  // "80GiB", "24 GB", "512M"

}  // namespace megalith
