#include "checkpoint/precision.h"

#include "base/log.h"

namespace megalith {

bool is_hurt_by_bf16(const Checkpoint& checkpoint) {
  if (checkpoint.config().family != "gpt_neox") return false;
  if (checkpoint.manifest()) return !checkpoint.manifest()->settings.contains("--bf16");
  Json config = parse_json(checkpoint.config().text, "config.json");
  return config["dtype"] != "bfloat16" && config["torch_dtype"] != "bfloat16";
}

void warn_of_precision(const Checkpoint& checkpoint, DType type) {
  if (type != DType::kBF16 || !is_hurt_by_bf16(checkpoint)) return;
  warn_of("doubtful-setting",
          "{} is a GPT-NeoX model that was not trained in bf16, which can multiply its perplexity; "
          "use --fp16 or --fp32",
          checkpoint.folder().string());
}

}  // namespace megalith
