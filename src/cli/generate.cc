#include "infer/generate.h"

#include <nlohmann/json.hpp>

#include "base/log.h"
#include "base/strings.h"
#include "cli/command.h"
#include "formats/json.h"

namespace megalith {
namespace {

class GenerateCommand final : public Command {
 public:
  void declare(FlagTable& table) override {
    table.begin_group("Generation");
    table.add("--load", "MODEL", config_.load, "A checkpoint, or a Hugging Face folder or name");
    table.add_custom("--prompt", Flag::Arity::kOne, "TEXT", "The text to continue",
                     [this](const Values& values) { config_.prompt = values[0]; });
    table.add_custom("--prompt-tokens", Flag::Arity::kOne, "1,2,3", "Or its ids",
                     [this](const Values& values) { read_ids(values[0]); });
    table.add("--max-new-tokens", config_.max_new_tokens, kSize, "Stop after this many");
    table.add("--temperature", config_.temperature, {}, "0 is greedy");
    table.add("--seed", config_.seed, {0, 0xFFFFFFFF}, "Seeds the sampling");
    add_tokenizer_flags(table, config_.tokenizer);
    add_precision_flags(table, config_.precision);
    add_common_flags(table, config_.common);
  }

  int run(const Settings&) override {
    if (config_.load.empty()) refuse("there is no model to run; add --load MODEL");
    if (config_.prompt.has_value() == !config_.prompt_tokens.empty()) {
      refuse("give one of --prompt TEXT and --prompt-tokens 1,2,3");
    }
    const bool json = config_.common.json;
    const auto backend = config_.common.open();
    const Generation result = generate(config_, *backend, [json](std::string_view text) {
      if (!json) print_result(text);
    });
    const Json fields = {{"text", result.text},
                         {"tokens", result.tokens},
                         {"tokens_per_second", result.tokens_per_second},
                         {"cache_compression", 1.0}};
    print_result((json ? dump_json(fields) : "") + "\n");
    if (result.filled_context) warn("the text stopped at the end of the model's context");
    info("{} tokens at {:.1f} a second", result.tokens.size(), result.tokens_per_second);
    return 0;
  }

 private:
  void read_ids(std::string list) {
    std::erase(list, ' ');
    for (const std::string& id : split(list, ',')) {
      config_.prompt_tokens.push_back(
          int32_t(integer_value("--prompt-tokens", id, {0, INT32_MAX})));
    }
  }

  GenerateConfig config_;
};

}  // namespace

std::unique_ptr<Command> make_generate_command() { return std::make_unique<GenerateCommand>(); }

}  // namespace megalith
