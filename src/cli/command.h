// The subcommands, and the parsing of their arguments.
#pragma once

#include <memory>
#include <span>
#include <string_view>

#include "base/error.h"
#include "config/flags/table.h"

namespace megalith {

// One subcommand, which declares its flags and then runs with them.
class Command {
 public:
  virtual ~Command() = default;

  // Sees the command line before declare(), for a command whose flags depend on it.
  virtual void preview_arguments(const Values&) {}
  // Takes from the command line what is not flags, and returns the rest.
  virtual Values take_words(Values words) { return words; }
  virtual void declare(FlagTable& table) = 0;
  // Called with the flags applied; `given` is what the command line said. Returns the exit status.
  virtual int run(const Settings& given) = 0;
  // Called instead of run() if the flags are refused, before the error is reported.
  virtual void on_bad_flags(const Error&) {}
};

struct CommandEntry {
  std::string_view name;
  std::string_view summary;  // Empty for one that users do not run.
  std::string_view example;
  std::unique_ptr<Command> (*make)();
};

std::unique_ptr<Command> make_preprocess_command();
std::unique_ptr<Command> make_train_command();
std::unique_ptr<Command> make_plan_command();
std::unique_ptr<Command> make_eval_command();
std::unique_ptr<Command> make_generate_command();
std::unique_ptr<Command> make_serve_command();
std::unique_ptr<Command> make_convert_command();
std::unique_ptr<Command> make_inspect_command();
std::unique_ptr<Command> make_doctor_command();
std::unique_ptr<Command> make_run_command();
std::unique_ptr<Command> make_bench_command();
std::unique_ptr<Command> make_trace_command();
std::unique_ptr<Command> make_summary_command();
std::unique_ptr<Command> make_loaders_command();
std::unique_ptr<Command> make_help_command();
std::unique_ptr<Command> make_trace_load_command();

bool asks_for_help(const Values& words);
// Works without parsing, so that it also applies to a command line that will be refused.
bool asks_for_json(const FlagTable& table, const Values& words);

// Parses the words after the command's name. Nothing is returned if they asked for --help.
std::optional<Settings> parse_arguments(const CommandEntry& entry, const FlagTable& table,
                                        const Values& words);

// For a shell: what the last of `words` could become, one to a line. None means a file's name.
std::string completions(std::span<const CommandEntry> commands, Values words);

}  // namespace megalith
