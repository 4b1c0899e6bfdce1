// The only file that includes CLI11, which is slow to compile.
#include <CLI/CLI.hpp>

#include "base/error.h"
#include "base/log.h"
#include "base/strings.h"
#include "cli/command.h"
#include "config/dialects/known.h"
#include "config/dialects/trl.h"
#include "config/job_file.h"

namespace megalith {
namespace {

CLI::Option* declare(CLI::App& app, const Flag& flag) {
  Values names = flag.aliases;
  names.insert(names.begin(), flag.name);
  CLI::Option* option = nullptr;
  if (flag.arity == Flag::Arity::kSwitch) {
    option = app.add_flag(join(names, ","))->disable_flag_override();
  } else {
    option = app.add_option(join(names, ","))->type_name(flag.value_name);
  }
  if (flag.arity == Flag::Arity::kList) option->expected(1, -1)->allow_extra_args();
  // An empty group hides a flag from --help.
  return option->description(flag.help)->group(flag.help.empty() ? "" : flag.group)->take_all();
}

bool is_free_text(const Flag& flag) { return flag.value_name == "TEXT"; }

bool is_yaml(const std::string& word) {
  const std::string name = lower_case(word);
  return name.ends_with(".yml") || name.ends_with(".yaml");
}

bool names_a_config_folder(const Values& words) {
  return std::ranges::any_of(words, [](const std::string& word) {
    return word.starts_with("-d") || word.starts_with("--conf_dir") ||
           word.starts_with("--conf-dir");
  });
}

const Flag* flag_spelt(const FlagTable& table, const std::string& name) {
  const auto found = std::ranges::find_if(table.flags(), [&](const Flag& flag) {
    return flag.name == name || std::ranges::count(flag.aliases, name) > 0;
  });
  return found == table.flags().end() ? nullptr : &*found;
}

// Joins each unknown flag and its values into one word, so that the values are not reported as
// stray arguments. Words that may name a config file are left alone.
Values with_unknown_flags_joined(const FlagTable& table, const Values& words) {
  const bool any_word_is_config = names_a_config_folder(words);
  Values joined;
  bool open = false;  // The last word is such a flag.
  for (const std::string& word : words) {
    if (open &&
        (parse_real(word) || !(any_word_is_config || word.starts_with('-') || is_yaml(word)))) {
      joined.back() += (contains(joined.back(), "=") ? " " : "=") + word;
      continue;
    }
    const Flag* before = joined.empty() ? nullptr : flag_spelt(table, joined.back());
    open = word.size() > 2 && word.starts_with("--") && word != "--help" && !contains(word, "=") &&
           !flag_spelt(table, word) && !(before && before->arity >= Flag::Arity::kOne);
    joined.push_back(word);
  }
  return joined;
}

// Gives an empty value to each flag whose optional value was omitted. A config file is never taken
// as that value, which may name a file to write.
Values with_empty_values(const FlagTable& table, Values words) {
  const bool any_word_is_config = names_a_config_folder(words);
  for (const Flag& flag : table.flags()) {
    if (flag.arity != Flag::Arity::kOptional) continue;
    for (auto word = words.begin(); word != words.end(); ++word) {
      const auto next = word + 1;
      if (*word == flag.name &&
          (any_word_is_config || next == words.end() || next->starts_with('-') || is_yaml(*next)))
        *word += '=';
    }
  }
  return words;
}

// CLI11 reads "[a,b]" as two values, and gives `--flag=` the next word. A trailing NUL, which no
// real argument can contain, prevents the first.
Values literal_words(const FlagTable& table, const Values& words) {
  const auto takes_text = [&](const std::string& word) {
    return std::ranges::any_of(
        table.flags(), [&](const Flag& flag) { return flag.name == word && is_free_text(flag); });
  };
  Values literal;
  for (const std::string& word : words) {
    const bool is_text = !literal.empty() && takes_text(literal.back());
    if (!is_text && word.starts_with("--") && word.find('=') == word.size() - 1 &&
        flag_spelt(table, word.substr(0, word.size() - 1))) {
      literal.insert(literal.end(), {word.substr(0, word.size() - 1), ""});
    } else {
      literal.push_back(word.ends_with(']') ? word + '\0' : word);
    }
  }
  return literal;
}

Values as_typed(Values words) {
  for (std::string& word : words) std::erase(word, '\0');
  return words;
}

Values values_of(const Flag& flag, const CLI::Option& option) {
  if (flag.arity == Flag::Arity::kSwitch) return {};
  Values values = as_typed(option.results());
  if (flag.arity == Flag::Arity::kOptional && values[0].empty()) return {};
  // `--save $UNSET --fp16` must not train in fp32 into a folder named --fp16.
  if (!is_free_text(flag) && values[0].starts_with("--")) {
    refuse("{} needs a value and is followed by {}; is a shell variable unset?", flag.name,
           values[0]);
  }
  // `--data-path a.txt job.yaml` must not train on the job's own text.
  if (values.size() > 1 && is_yaml(values.back()) && !flag.name.ends_with("config") &&
      !is_yaml(values[0]) && !parse_real(values[values.size() - 2])) {
    refuse("{} would be read as a value of {}; put it before the flags, or first in that list",
           shell_quoted(values.back()), flag.name);
  }
  return flag.with_home_expanded(values);
}

[[noreturn]] void refuse_unknown(const CommandEntry& entry, const FlagTable& table,
                                 const std::string& word) {
  if (word.ends_with(".py")) refuse("Megalith takes the place of {}; leave that word out", word);
  if (word.ends_with(".json") && !table.takes_configs.empty()) {
    refuse(
        "'{0}' belongs to no flag; give DeepSpeed's as --deepspeed_config {1}, or GPT-NeoX's as "
        "--neox-config {1}",
        word, shell_quoted(word));
  }
  if (!word.starts_with('-') || word == "-" || word == "--") {
    refuse("'{}' belongs to no flag; quote a value with spaces, or see `megalith {} --help`", word,
           entry.name);
  }
  Values names;
  for (const Flag& flag : table.flags()) {
    names.push_back(flag.name);
    names.insert(names.end(), flag.aliases.begin(), flag.aliases.end());
  }
  const std::string name = split(word, '=')[0];
  refuse_trl_name(table, name);
  if (table.on_unknown) table.on_unknown(name);
  if (const auto meant = closest(name, names)) {
    refuse("unknown flag {}; did you mean {}?", name, *meant);
  }
  refuse("unknown flag {}; `megalith {} --help` lists the flags", name, entry.name);
}

// `configs` are the files that no flag came before.
void add_configs(const FlagTable& table, const Values& configs, Settings& settings) {
  if (!configs.empty()) {
    const bool are_neox = !table.takes_configs.empty() && (settings.contains("--conf_dir") ||
                                                           settings.contains(table.takes_configs) ||
                                                           !are_job_files(table, configs));
    std::ranges::copy(configs,
                      std::back_inserter(settings[are_neox ? table.takes_configs : kJobFileFlag]));
  }
  expand_job_files(table, settings);
  if (settings.contains("--json")) set_log_json(true);
}

}  // namespace

bool asks_for_help(const Values& words) {
  return std::ranges::count(words, "--help") + std::ranges::count(words, "-h") > 0;
}

bool asks_for_json(const FlagTable& table, const Values& words) {
  for (size_t i = 0; i < words.size() && words[i] != "--"; ++i) {
    if (words[i] == "--json" || words[i] == "--json=true") return true;
    if (const Flag* flag = flag_spelt(table, words[i]); flag && is_free_text(*flag)) ++i;
  }
  return false;
}

std::optional<Settings> parse_arguments(const CommandEntry& entry, const FlagTable& table,
                                        const Values& words) {
  set_log_json(asks_for_json(table, words));
  CLI::App app(fmt::format("Example:\n  {}\n\n{}.", entry.example, entry.summary),
               fmt::format("megalith {}", entry.name));
  app.allow_extras();
  app.get_formatter()->column_width(36);

  // As in Megatron, the last repeat of a flag wins, so each one's values are taken as it is parsed.
  Settings settings;
  for (const Flag& flag : table.flags()) {
    CLI::Option* option = declare(app, flag);
    option->each([&settings, &flag, option](const std::string&) {
      const Values values = values_of(flag, *option);
      if (flag.repeats) return settings[flag.name].push_back(values[0]);
      Values& kept = settings.try_emplace(flag.name, values).first->second;
      if (kept == values) return;
      warn_of("setting-replaced", "{} replaces the earlier {}", spelt(flag.name, values),
              spelt(flag.name, kept));
      kept = values;
    });
    option->trigger_on_parse();
  }
  try {
    const Values literal =
        literal_words(table, with_empty_values(table, with_unknown_flags_joined(table, words)));
    app.parse(Values(literal.rbegin(), literal.rend()));
  } catch (const CLI::CallForHelp&) {
    print_result(app.help());
    return std::nullopt;
  } catch (const CLI::ParseError& error) {
    refuse("{}; see `megalith {} --help`", error.what(), entry.name);
  }
  // The values are stored in their variables here, so that one message names every fault.
  Refusals refusals;
  Values configs;
  for (const std::string& word : as_typed(app.remaining())) {
    const bool is_config =
        !word.starts_with('-') &&
        (is_yaml(word) || (settings.contains("--conf_dir") && !word.ends_with(".py")));
    const std::string name = word.substr(0, word.find('='));
    if (is_config && flag_spelt(table, kJobFileFlag)) {
      configs.push_back(word);
    } else if (table.on_unknown && is_ignored_flag(name)) {
      settings[name] = name == word ? Values() : Values{word.substr(name.size() + 1)};
    } else {
      refusals.attempt([&] { refuse_unknown(entry, table, word); });
    }
  }
  for (const Flag& flag : table.flags()) {
    if (const auto given = settings.find(flag.name); given != settings.end())
      refusals.attempt([&] { table.apply({*given}); });
  }
  refusals.attempt([&] { add_configs(table, configs, settings); });
  refusals.throw_any();
  return settings;
}

}  // namespace megalith
