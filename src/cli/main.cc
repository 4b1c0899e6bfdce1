#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>

#include "backend/cpu/cpu_backend.h"
#include "base/caught.h"
#include "base/log.h"
#include "base/strings.h"
#include "base/version.h"
#include "cli/command.h"

namespace megalith {
namespace {

constexpr CommandEntry kCommands[] = {
    {"preprocess", "Tokenise text or rows into Megatron's .bin and .idx files",
     "megalith preprocess --input books.jsonl --output-prefix books --tokenizer-model "
     "openai-community/gpt2 --append-eod",
     make_preprocess_command},
    {"train", "Pretrain a model, fine-tune one, or resume a run",
     "megalith train --data-path book.txt --train-iters 500 --save out", make_train_command},
    {"plan", "Show what a training job needs on each rank, and the layouts that fit",
     "megalith plan --load openai-community/gpt2 --bf16 --world-size 8 --device-memory 80GiB",
     make_plan_command},
    {"eval", "Score a model by its loss, its choices or its answers, alone or beside another",
     "megalith eval --load openai-community/gpt2 --data-path book.txt", make_eval_command},
    {"generate", "Continue a prompt",
     "megalith generate --load openai-community/gpt2 --prompt 'Once upon a time'",
     make_generate_command},
    {"serve", "Answer OpenAI's API for completions and chats",
     "megalith serve --load HuggingFaceTB/SmolLM2-135M-Instruct --port 8000", make_serve_command},
    {"convert", "Write a checkpoint in Hugging Face's format, Megatron's or GGUF",
     "megalith convert --load checkpoints/global_step1000 --save model --to hf",
     make_convert_command},
    {"inspect", "Show what a checkpoint, a pickle or a data set holds, without executing it",
     "megalith inspect model_optim_rng.pt", make_inspect_command},
    {"doctor", "Find what will stop or slow a job on this node, or what stopped one from its log",
     "megalith doctor --log slurm-4121.out", make_doctor_command},
    {"run", "Check, launch and watch any program, such as a PyTorch job",
     "megalith run --nproc-per-node 8 -- python train.py", make_run_command},
    {"bench", "Measure the collectives between the ranks, as nccl-tests does",
     "megalith bench collectives --nproc-per-node 2 -b 1K -e 64M -f 4", make_bench_command},
    {"trace", "Load an untrusted model or run a program in a sandbox, and report what it does",
     "megalith trace --loader megatron --model model_optim_rng.pt --size 7B", make_trace_command},
    {"summary", "Show a saved trace", "megalith summary --trace-path trace.json",
     make_summary_command},
    {"loaders", "List what `trace` can load", "megalith loaders", make_loaders_command},
    {"help", "Show a loader's flags", "megalith help megatron", make_help_command},
    {"trace-load", "", "", make_trace_load_command},
};

std::string usage() {
  std::string text = fmt::format("Example:\n  {}\n\n", kCommands[1].example);
  text += "Megalith pretrains, fine-tunes and runs large language models.\n\n";
  text += "Usage: megalith COMMAND [FLAGS]\n\n";
  for (const CommandEntry& entry : kCommands) {
    if (!entry.summary.empty()) text += fmt::format("  {:<12}{}\n", entry.name, entry.summary);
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

// Nothing if the flags ask for --help.
std::optional<Settings> read_flags(const CommandEntry& entry, Command& command,
                                   const Values& words) {
  FlagTable table;
  command.preview_arguments(words);
  command.declare(table);
  try {
    return parse_arguments(entry, table, command.take_words(words));
  } catch (const Error& error) {
    command.on_bad_flags(error);
    throw;
  }
}

int dispatch(Values words) {
  set_log_json(asks_for_json({}, words));  // Until the command's flags are known.
  // The deepspeed launcher puts this flag first.
  if (words.size() > 1 &&
      (words[0].starts_with("--local_rank=") || words[0].starts_with("--local-rank="))) {
    std::swap(words[0], words[1]);
  }
  if (words.empty())
    refuse("no command was given{}", in_lines("\n\n" + std::string(trimmed(usage()))));
  if (words[0] == "--complete") {
    print_result(completions(kCommands, Values(words.begin() + 1, words.end())));
    return 0;
  }
  if (words[0] == "help" && words.size() > 1 &&
      std::ranges::count(kCommands, words[1], &CommandEntry::name) > 0)
    words = {words[1], "--help"};
  if (words[0] == "--help" || words[0] == "-h" || words == Values{"help"} ||
      words[0] == "--version") {
    print_result(words[0] == "--version" ? build_report() : usage());
    return 0;
  }
  Values names;
  for (const CommandEntry& entry : kCommands) {
    if (!entry.summary.empty()) names.emplace_back(entry.name);
    if (entry.name != words[0]) continue;
    const std::unique_ptr<Command> command = entry.make();
    const auto given = read_flags(entry, *command, Values(words.begin() + 1, words.end()));
    return given ? command->run(*given) : 0;
  }
  if (const auto meant = closest(words[0], names)) {
    refuse("unknown command '{}'; did you mean {}?", words[0], *meant);
  }
  refuse("unknown command '{}'; the commands are {}", words[0], join(names, ", "));
}

}  // namespace
}  // namespace megalith

int main(int argc, char** argv) {
  using namespace megalith;
  // Both signals would kill the process silently. When ignored, they become errors of the write
  // that caused them.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  // If a standard descriptor is closed, the next file opened would get its number and receive the
  // log. Writes to the placeholder still fail.
  for (int fd = 0; fd <= STDERR_FILENO; ++fd) {
    if (fcntl(fd, F_GETFD) < 0) open("/dev/null", O_RDONLY);
  }
  try {
    return dispatch(Values(argv + 1, argv + argc));
  } catch (...) {
    const Error error = caught_error();
    log_error(error.cause(), error.what(), static_cast<int>(error.status()));
    return static_cast<int>(error.status());
  }
}
