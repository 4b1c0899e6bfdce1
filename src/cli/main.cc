#include <csignal>
#include <filesystem>
#include <new>

#include "backend/cpu/cpu_backend.h"
#include "base/error.h"
#include "base/log.h"
#include "base/strings.h"
#include "base/version.h"
#include "cli/command.h"

namespace megalith {
namespace {

constexpr CommandEntry kCommands[] = {
    {"preprocess", "Tokenise text or JSON Lines into Megatron's .bin and .idx files",
     "megalith preprocess --input books.jsonl --output-prefix books --tokenizer-model "
     "openai-community/gpt2 --append-eod",
     make_preprocess_command},
    {"train", "Pretrain a model, fine-tune one, or resume a run",
     "megalith train --data-path book.txt --train-iters 500 --save out", make_train_command},
    {"eval", "Measure a model's loss and perplexity on some data",
     "megalith eval --load openai-community/gpt2 --data-path book.txt", make_eval_command},
    {"generate", "Continue a prompt",
     "megalith generate --load openai-community/gpt2 --prompt 'Once upon a time'",
     make_generate_command},
};

std::string usage() {
  std::string text = "Megalith pretrains, fine-tunes and runs large language models.\n\n";
  text += "Usage: megalith COMMAND [FLAGS]\n\n";
  for (const CommandEntry& entry : kCommands) {
    text += fmt::format("  {:<12}{}\n", entry.name, entry.summary);
  }
  return text + "\n`megalith COMMAND --help` lists its flags; `megalith --version` the build.\n";
}

std::string build_report() {
  std::string text =
      fmt::format("megalith {}\ninstruction set {}\n", version(), instruction_sets()[0]);
  for (const auto& [name, number] : library_versions())
    text += fmt::format("{} {}\n", name, number);
  return text;
}

int dispatch(const Values& words) {
  if (words.empty()) refuse("no command was given\n\n{}", usage());
  if (words[0] == "--help" || words[0] == "-h" || words[0] == "help" || words[0] == "--version") {
    print_result(words[0] == "--version" ? build_report() : usage());
    return 0;
  }
  Values names;
  for (const CommandEntry& entry : kCommands) {
    names.emplace_back(entry.name);
    if (entry.name != words[0]) continue;
    const std::unique_ptr<Command> command = entry.make();
    FlagTable table;
    command->declare(table);
    const auto given = parse_arguments(entry, table, Values(words.begin() + 1, words.end()));
    if (!given) return 0;
    table.apply(*given);
    return command->run(*given);
  }
  if (const auto meant = closest(words[0], names)) {
    refuse("unknown command '{}'; did you mean {}?", words[0], *meant);
  }
  refuse("unknown command '{}'; the commands are {}", words[0], join(names, ", "));
}

int report(Status status, std::string_view cause, std::string_view message) {
  info("error{}: {}", cause.empty() ? "" : fmt::format(" [{}]", cause), message);
  return static_cast<int>(status);
}

}  // namespace
}  // namespace megalith

int main(int argc, char** argv) {
  using namespace megalith;
  // Both would end us without a word. Ignored, they become errors of the write that caused them.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  try {
    return dispatch(Values(argv + 1, argv + argc));
  } catch (const Error& error) {
    return report(error.status(), error.cause(), error.what());
  } catch (const std::filesystem::filesystem_error& error) {
    // Running work reports its own failures, so this is a path that could not be looked at.
    return report(Status::kRefused, cause::kNone,
                  fmt::format("cannot use {}: {}; check the path and its permissions",
                              error.path1().string(), error.code().message()));
  } catch (const std::bad_alloc&) {
    return report(Status::kFailed, cause::kHostOom, "out of memory; free some, or shrink the job");
  } catch (const std::exception& error) {
    return report(Status::kFailed, cause::kNone, error.what());
  }
}
