// The one file that sees CLI11, which is slow to compile.
#include <CLI/CLI.hpp>

#include "base/error.h"
#include "base/log.h"
#include "base/strings.h"
#include "cli/command.h"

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

[[noreturn]] void refuse_unknown(const CommandEntry& entry, const FlagTable& table,
                                 const std::string& word) {
  if (!word.starts_with('-')) {
    refuse("'{}' belongs to no flag; quote a value with spaces, or see `megalith {} --help`", word,
           entry.name);
  }
  Values names;
  for (const Flag& flag : table.flags()) {
    names.push_back(flag.name);
    names.insert(names.end(), flag.aliases.begin(), flag.aliases.end());
  }
  const std::string name = split(word, '=')[0];
  if (const auto meant = closest(name, names)) {
    refuse("unknown flag {}; did you mean {}?", name, *meant);
  }
  refuse("unknown flag {}; `megalith {} --help` lists the flags", name, entry.name);
}

}  // namespace

std::optional<Settings> parse_arguments(const CommandEntry& entry, const FlagTable& table,
                                        const Values& words) {
  CLI::App app(fmt::format("Example:\n  {}\n\n{}.", entry.example, entry.summary),
               fmt::format("megalith {}", entry.name));
  app.allow_extras();
  app.get_formatter()->column_width(36);

  // As in Megatron, the last repeat of a flag wins, so each one's values are taken as it is parsed.
  Settings settings;
  for (const Flag& flag : table.flags()) {
    CLI::Option* option = declare(app, flag);
    option->each([&settings, &flag, option](const std::string&) {
      const Values values = flag.arity == Flag::Arity::kSwitch ? Values{} : option->results();
      Values& kept = settings.try_emplace(flag.name, values).first->second;
      if (kept == values) return;
      warn("{} replaces the earlier {}", spelt(flag.name, values), spelt(flag.name, kept));
      kept = values;
    });
    option->trigger_on_parse();
  }
  try {
    app.parse(Values(words.rbegin(), words.rend()));
  } catch (const CLI::CallForHelp&) {
    print_result(app.help());
    return std::nullopt;
  } catch (const CLI::ParseError& error) {
    refuse("{}; see `megalith {} --help`", error.what(), entry.name);
  }
  for (const std::string& word : app.remaining()) refuse_unknown(entry, table, word);
  return settings;
}

}  // namespace megalith
