#include "config/flags/lora.h"

#include "base/strings.h"

namespace megalith {
namespace {

// Commas may part them as well as spaces.
Values names_among(const Values& values) {
  Values names = split(join(values, ","), ',');
  std::erase(names, "");
  return names;
}

}  // namespace

void add_lora_flags(FlagTable& table, LoraFlags& flags) {
  table.begin_group("LoRA");
  table.unstored.add("--lora-rank", flags.rank, {1, 1 << 12}, "Train only adapters of this rank")
      .alias("--lora-r");
  table.unstored.add("--lora-alpha", flags.alpha, {1e-6, 1e6},
                     "They are scaled by this over the rank (default twice the rank)");
  table.unstored.add("--lora-dropout", flags.dropout, {0, 0.99999}, "On their inputs (default 0)");
  table.unstored.add_custom(
      "--lora-target-modules", Flag::Arity::kList, "NAME",
      "PEFT's names, or qkv_proj for one adapter on all three (default all-linear)",
      [&flags](const Values& values) { flags.targets = names_among(values); });
  table.unstored.add_custom(
      "--lora-target-parameters", Flag::Arity::kList, "NAME",
      "Also adapt each routed expert's gate_up_proj, down_proj or both",
      [&flags](const Values& values) { flags.parameters = names_among(values); });
  table.unstored.add("--lora-trainable-tokens", "TOKEN", flags.tokens,
                     "Also train these tokens' rows of the embedding and the head: spellings, ids, "
                     "none, all, or auto for the marks that the base never trained (default auto)");
  add_base_model_flags(table, flags.base);
}

void add_base_model_flags(FlagTable& table, BaseModel& base) {
  table.unstored.add("--lora-base", "MODEL", base.name,
                     "The base of the adapter in --load, if it has moved or been converted");
  table.unstored.add("--load-in-4bit", base.in_4bit,
                     "Quantise the frozen linear layers to NF4 as they load, as in QLoRA");
}

}  // namespace megalith
