#include "config/dialects/trl.h"

#include <algorithm>

#include "base/error.h"
#include "base/strings.h"

namespace megalith {
namespace {

struct TrlSetting {
  std::string_view names;
  std::string_view answer;  // Its first flag is the one that the command must have.
};

constexpr TrlSetting kTrlSettings[] = {
    {"model-name-or-path model-name model model-id base-model", "use --load"},
    {"model-revision", "use --load NAME@REVISION"},
    {"resume-from-checkpoint", "use --load with the --save folder"},
    {"output-dir", "use --save"},
    {"dataset-name dataset train-dataset train-file data-files", "use --data-path"},
    {"dataset-config dataset-train-split", "use --data-path NAME:CONFIG:SPLIT"},
    {"eval-dataset validation-file dataset-test-split", "use --valid-data-path"},
    {"dataset-text-field", "use --json-keys"},
    {"learning-rate", "use --lr"},
    {"lr-scheduler-type lr-scheduler", "use --lr-decay-style"},
    {"warmup-ratio", "use --lr-warmup-fraction"},
    {"warmup-steps", "use --lr-warmup-iters"},
    {"num-train-epochs num-epochs", "use --epochs"},
    {"max-steps", "use --train-iters"},
    {"per-device-train-batch-size per-device-eval-batch-size",
     "use --micro-batch-size, which counts packed rows unless you add --no-packing"},
    {"gradient-accumulation-steps", "use --global-batch-size, the rows of all ranks in one step"},
    {"max-length max-seq-length max-prompt-length", "use --seq-length"},
    {"packing padding-free", "examples are packed unless you give --no-packing"},
    {"completion-only-loss assistant-only-loss",
     "only answers count unless you give --train-on-prompt"},
    {"chat-template-path", "use --chat-template"},
    {"max-grad-norm", "use --clip-grad"},
    {"adam-epsilon", "use --adam-eps"},
    {"optim", "the optimizer is AdamW, which --adam-beta1 and the flags beside it set"},
    {"gradient-checkpointing", "use --recompute-granularity full"},
    {"dtype torch-dtype", "use --bf16, --fp16 or --fp32"},
    {"attn-implementation", "leave it out, or see --attention-backend"},
    {"use-peft", "use --lora-rank"},
    {"target-modules", "use --lora-target-modules"},
    {"lora-modules-to-save modules-to-save trainable-token-indices", "use --lora-trainable-tokens"},
    {"bnb-4bit-quant-type use-bnb-nested-quant",
     "--load-in-4bit always takes NF4 with double quantisation"},
    {"fsdp fsdp-config", "use --zero-stage 3"},
    {"logging-steps", "use --log-interval"},
    {"eval-steps eval-strategy evaluation-strategy", "use --eval-interval"},
    {"save-steps save-strategy", "use --save-interval"},
    {"save-total-limit", "use --keep-last"},
    {"save-only-model", "use --no-save-optim"},
    {"load-best-model-at-end metric-for-best-model", "use --keep-best"},
    {"logging-dir", "use --tensorboard-dir"},
    {"report-to run-name",
     "use --metrics-file, which `python -m megalith.report` sends to MLflow or W&B"},
    {"beta", "use --dpo-beta; GRPO has no KL term here"},
    {"loss-type num-iterations",
     "each --objective has only TRL's default loss, and one update for each batch"},
    {"reward-funcs", "use --reward"},
    {"use-vllm vllm-mode", "leave it out, since --objective grpo samples with its own engine"}};

const TrlSetting* find_trl_setting(std::string name) {
  std::ranges::replace(name, '_', '-');
  const auto* found = std::ranges::find_if(kTrlSettings, [&](const TrlSetting& setting) {
    return name.starts_with("--") &&
           std::ranges::count(words_of(setting.names), name.substr(2)) > 0;
  });
  return found == std::end(kTrlSettings) ? nullptr : found;
}

}  // namespace

bool is_trl_name(const std::string& name) { return find_trl_setting(name) != nullptr; }

void refuse_trl_name(const FlagTable& table, const std::string& name) {
  const TrlSetting* setting = find_trl_setting(name);
  if (!setting) return;
  const std::string_view from_flag = setting->answer.substr(setting->answer.find("--"));
  if (std::ranges::count(table.flags(), from_flag.substr(0, from_flag.find_first_of(" ,;")),
                         &Flag::name) > 0)
    refuse("{} is Hugging Face's name, and no flag here; {}", name, setting->answer);
}

}  // namespace megalith
