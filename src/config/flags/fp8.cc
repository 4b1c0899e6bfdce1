#include "config/flags/fp8.h"

namespace megalith {

void add_fp8_flags(FlagTable& table, Fp8Flags& flags) {
  using enum Fp8Recipe;
  using Format = std::optional<DType>;
  Fp8Settings& fp8 = flags.settings;
  table.begin_group("FP8");
  table.stored
      .add_choice<Format, Format>(
          "--fp8-format", flags.gradient_type,
          {{"hybrid", DType::kE5M2}, {"e4m3", DType::kE4M3}, {"none", std::nullopt}},
          "Run the blocks' matmuls in FP8: E4M3, with E5M2 gradients if hybrid")
      .topic = "fp8";
  for (const auto& [name, type] :
       {std::pair("--fp8-hybrid", DType::kE5M2), {"--fp8-e4m3", DType::kE4M3}}) {
    table.stored
        .add_custom(name, Flag::Arity::kSwitch, "", "An older name for that --fp8-format",
                    [&flags, format = type](const Values&) { flags.gradient_type = format; })
        .topic = "fp8";
  }
  table.stored.add_choice<Fp8Recipe, Fp8Recipe>(
      "--fp8-recipe", fp8.recipe,
      {{"tensorwise", kTensorwise}, {"delayed", kDelayed}, {"blockwise", kBlockwise}},
      "Scale each tensor by its amax, by its amax in earlier steps, or in blocks of 128");
  table.stored.add("--fp8-margin", fp8.margin, {0, 16},
                   "Delayed scaling leaves room for 2^this times the amax");
  table.stored.add("--fp8-amax-history-len", fp8.history_length, {1, 1 << 14},
                   "The steps that it remembers");
  table.stored.add_choice<bool, bool>("--fp8-amax-compute-algo", fp8.most_recent,
                                      {{"max", false}, {"most_recent", true}},
                                      "Which of their amaxes it takes");
  table.stored.add("--no-fp8-wgrad", flags.no_weight_gradients,
                   "Compute the weights' gradients in bf16");
  table.stored.add("--first-last-layers-bf16", flags.ends_in_bf16,
                   "Keep the first and the last layers in bf16");
  table.stored.add("--num-layers-at-start-in-bf16", flags.first_layers, {0, kSize.most},
                   "How many of the first");
  table.stored.add("--num-layers-at-end-in-bf16", flags.last_layers, {0, kSize.most},
                   "How many of the last");
  table.unstored.add("--fp8-param-gather", fp8.param_gather,
                     "Hold and gather trained weights in FP8, with no bf16 copy");
}

std::optional<Fp8Settings> choose_fp8(const Fp8Flags& flags, DType type, const ModelSpec& spec,
                                      const Layout& layout, int64_t sequence_length) {
  if (!flags.gradient_type) return std::nullopt;
  Fp8Settings fp8 = flags.settings;
  fp8.gradient_type = *flags.gradient_type;
  fp8.weight_gradients = !flags.no_weight_gradients;
  if (flags.ends_in_bf16) {
    fp8.first_bf16_layers = flags.first_layers;
    fp8.last_bf16_layers = flags.last_layers;
  }
  if (type == DType::kF16) {
    refuse(
        "FP8 does not go with --fp16, whose changing loss scale would defeat FP8's own scales; use "
        "--bf16, or add --fp8-format none");
  }
  if (fp8.first_bf16_layers + fp8.last_bf16_layers >= spec.layers()) {
    refuse(
        "--first-last-layers-bf16 keeps {} + {} layers in bf16, which leaves none of the {} for "
        "FP8; lower --num-layers-at-start-in-bf16 or --num-layers-at-end-in-bf16",
        fp8.first_bf16_layers, fp8.last_bf16_layers, spec.layers());
  }
  if (const std::string why = why_not_fp8(fp8, spec, layout, sequence_length); !why.empty())
    refuse("{}", why);
  return fp8;
}

}  // namespace megalith
