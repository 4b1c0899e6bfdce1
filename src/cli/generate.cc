#include "infer/generate.h"

#include <unistd.h>

#include <iostream>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/log.h"
#include "base/strings.h"
#include "cli/command.h"
#include "cli/inference_flags.h"
#include "config/flags/lora.h"
#include "config/job_file.h"
#include "infer/generation_config.h"
#include "io/json.h"

namespace megalith {
namespace {

constexpr int64_t kLongestTurn = 16 << 20;  // As for any other prompt.

std::string json_line(const Generation& result) {
  constexpr const char* kFinishes[] = {"end", "stop", "length", "context", "cache"};
  const Json fields = {{"text", result.text},
                       {"tokens", result.tokens},
                       {"finish_reason", kFinishes[int(result.finish)]},
                       {"prompt_tokens", result.prompt_tokens},
                       {"tokens_per_second", result.tokens_per_second},
                       {"cache_compression", result.compression.overall()},
                       {"cache_compression_by_layer", result.compression.by_layer()},
                       {"prompt_tokens_per_second", result.throughput.prompt.per_second()},
                       {"batch_tokens_per_second", result.throughput.decoding.per_second()},
                       {"cache_bytes", result.cache_bytes}};
  return with_member(dump_json(fields), "row", result.row);
}

// False at the end of the input.
bool read_line(std::string& line) {
  line.clear();
  for (char letter = 0; std::cin.get(letter); line += letter) {
    if (letter == '\n') return true;
    if (std::ssize(line) == kLongestTurn)
      refuse("a turn has more than {}, which is the limit; end each with a line break",
             human_bytes(kLongestTurn));
  }
  return !line.empty();
}

// The next line that is not blank.
std::optional<std::string> read_turn() {
  const bool typed = isatty(STDIN_FILENO);
  std::string line;
  while (line.find_first_not_of(" \t\r") == std::string::npos) {
    if (typed) std::cerr << "> ";
    if (read_line(line)) continue;
    if (typed) std::cerr << "\n";
    return std::nullopt;
  }
  if (line.ends_with('\r')) line.pop_back();
  return line;
}

class GenerateCommand final : public Command {
 public:
  void declare(FlagTable& table) override {
    declare_prompts(table);
    table.begin_group("Generation");
    table.add("--max-new-tokens", config_.max_new_tokens, kSize,
              "Stop after this many (default 128; in a chat, 1024)");
    add_sampling_flags(table, config_, ignores_file_);
    table.add("--seed", config_.seed, {0, 0xFFFFFFFF}, "Seeds the sampling");
    table.add("--ignore-eos", config_.ignore_end, "Go on past an end token");
    add_engine_flags(table, config_);
    add_job_file_flag(table);
  }

  int run(const Settings& typed) override {
    check_flags();
    const bool json = config_.common.json, converses = config_.prompt.given() == 0;
    bool parted = true;  // A blank line lies between two prompts' texts.
    const Listener listener{.show =
                                [&](std::string_view text) {
                                  if (json) return;
                                  if (!std::exchange(parted, true)) print_result("\n");
                                  print_result(text);
                                },
                            .done =
                                [&](const Generation& result) {
                                  print_result((json ? json_line(result) : "") + "\n");
                                  parted = converses;
                                },
                            .read_user_turn = read_turn};
    const auto backend = config_.common.open();
    const Checkpoint checkpoint(config_.load, HubFiles::kModel, config_.base_model);
    if (!ignores_file_)
      follow_generation_config(checkpoint.side_file("generation_config.json"), typed, config_);
    generate(config_, checkpoint, *backend, listener);
    return 0;
  }

 private:
  void declare_prompts(FlagTable& table) {
    PromptFlags& prompt = config_.prompt;
    table.begin_group("Model and prompts");
    table.add("--load", "MODEL", config_.load, "A checkpoint, or a Hugging Face folder or name");
    add_base_model_flags(table, config_.base_model);
    table.add_custom("--prompt", Flag::Arity::kOne, "TEXT", "The text to continue",
                     [&](const Values& values) { prompt.text = values[0]; });
    table.add_custom("--prompt-tokens", Flag::Arity::kOne, "1,2,3", "Or its ids",
                     [this](const Values& values) { read_ids(values[0]); });
    table.add("--prompt-file", "FILE", prompt.file,
              "Or many: one on each line, or rows as --data-path takes them");
    table.add("--prompt-key", "KEY", prompt.key,
              "Their field (default: that of an example, question or text)");
    table.add("--generate-prompt-file", "FILE", prompt.whole_file,
              "Or one, which is the whole file");
    table.add("--chat", prompt.chat, "Apply the chat format. With no prompt, hold a conversation");
    table.add_custom("--system", Flag::Arity::kOne, "TEXT", "The chat's system message",
                     [&](const Values& values) { prompt.system = values[0]; });
    add_chat_template_flags(table, prompt);
    table.add("--ignore-fields", "NAME", prompt.ignored_fields,
              "Read the rows of --prompt-file as if they lacked these");
  }

  void check_flags() const {
    const PromptFlags& prompt = config_.prompt;
    if (config_.load.empty()) refuse("there is no model to run; add --load MODEL");
    if (prompt.given() > 1 || (prompt.given() == 0 && !prompt.chats())) {
      refuse("give one of --prompt TEXT, --prompt-tokens 1,2,3 and --prompt-file FILE{}",
             prompt.given() == 0 ? ", or --chat for a conversation" : "");
    }
    if (prompt.chats() && !prompt.tokens.empty()) {
      refuse("the chat format applies to text, and --prompt-tokens gives ids; use --prompt");
    }
    if (!prompt.key.empty() && prompt.file.empty()) {
      refuse("--prompt-key names a field of --prompt-file; add that, or leave it out");
    }
  }

  void read_ids(std::string list) {
    std::erase(list, ' ');
    for (const std::string& id : split(list, ',')) {
      config_.prompt.tokens.push_back(
          int32_t(integer_value("--prompt-tokens", id, {0, INT32_MAX})));
    }
  }

  GenerateConfig config_;
  bool ignores_file_ = false;
};

}  // namespace

std::unique_ptr<Command> make_generate_command() { return std::make_unique<GenerateCommand>(); }

}  // namespace megalith
