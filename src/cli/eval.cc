#include <nlohmann/json.hpp>

#include "base/log.h"
#include "base/strings.h"
#include "cli/command.h"
#include "config/flags/lora.h"
#include "io/json.h"
#include "train/evaluate.h"

namespace megalith {
namespace {

class EvalCommand final : public Command {
 public:
  void declare(FlagTable& table) override {
    table.begin_group("Evaluation");
    table.add("--load", "MODEL", config_.load, "A checkpoint, or a Hugging Face folder or name");
    add_base_model_flags(table, config_.base_model);
    table.add("--seq-length", config_.sequence_length, kSize,
              "Tokens in a window (default the model's context, up to 1024; from the examples)");
    table.add("--micro-batch-size", config_.micro_batch, kSize,
              "Windows in a pass (default about 2048 tokens)");
    table.add("--eval-iters", config_.iterations, kPositive, "Stop after this many passes");
    add_data_flags(table, config_.data);
    add_dmc_flags(table, config_.dmc);
    add_tokenizer_flags(table, config_.tokenizer);
    add_precision_flags(table, config_.precision);
    add_common_flags(table, config_.common);
    add_gpu_flags(table, config_.common.gpu);
  }

  int run(const Settings&) override {
    if (config_.load.empty()) refuse("there is no model to evaluate; add --load MODEL");
    const auto backend = config_.common.open();
    const Evaluation result = evaluate_model(config_, *backend);
    if (config_.common.json) {
      Json fields = {
          {"loss", result.loss}, {"perplexity", result.perplexity()}, {"tokens", result.tokens}};
      if (!result.compression_by_layer.empty()) {
        fields["cache_compression"] = result.compression;
        fields["cache_compression_by_layer"] = result.compression_by_layer;
      }
      print_result(dump_json(fields) + "\n");
    } else {
      print_result(fmt::format("loss {:.6f}, perplexity {:.4f}, over {} tokens\n", result.loss,
                               result.perplexity(), human_count(result.tokens)));
    }
    return 0;
  }

 private:
  EvalConfig config_;
};

}  // namespace

std::unique_ptr<Command> make_eval_command() { return std::make_unique<EvalCommand>(); }

}  // namespace megalith
