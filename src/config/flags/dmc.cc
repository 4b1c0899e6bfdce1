#include "config/flags/dmc.h"

#include <cmath>

#include "base/strings.h"

namespace megalith {
namespace {

// NVIDIA's stages take 250, 6,000 and 2,000 steps.
std::string usual_stage_steps(int64_t steps) {
  if (steps < 3)
    refuse("--dmc-retrofit has three stages, and this run has {}; raise --train-iters",
           count_of(steps, "step"));
  const auto share = [&](double usual) {
    return std::max<int64_t>(1, std::llround(double(steps) * usual / 8250));
  };
  return fmt::format("{},{}", share(250), steps - share(250) - share(2000));
}

}  // namespace

void add_dmc_flags(FlagTable& table, DmcFlags& flags) {
  table.begin_group("Dynamic Memory Compression");
  table.add("--dmc", flags.on, "Merge the cache's entries (default: if the checkpoint shows DMC)")
      .alias("--generate-dmc");
  table.add("--no-dmc", flags.off, "Do not, whatever it shows");
  table.add("--dmc-window-size", flags.window, kDmcWindows,
            "Newest tokens of a run in its mean; 0 is all (default the checkpoint's, else 12)");
  table.add("--dmc-init-val", flags.offset, kDmcOffsets,
            "The offset of both logits (default the checkpoint's, else 5)");
}

std::string_view why_not_dmc(const ModelSpec& spec) {
  if (spec.widest_window() > 0) return "sliding-window attention";
  for (const LayerSpec& layer : spec.blocks) {
    const AttentionSpec& attention = layer.attention;
    if (layer.delta_net || attention.kv_source || attention.heads != spec.heads())
      return "layers whose caches differ";
    if (attention.latent) return "latent attention";
  }
  return "";
}

void add_dmc_training_flags(FlagTable& table, DmcTrainingFlags& f) {
  constexpr Range kRatios{1, 1024};
  table.begin_group("Dynamic Memory Compression");
  table.stored.add("--dmc-retrofit", f.retrofit, kRatios,
                   "Teach the model to compress its KV cache by this ratio, in three stages");
  table.stored.add("--dmc-stage-iters", "N,N", f.stage_steps,
                   "Steps of its first two stages (default 3% and 73% of the run)");
  table.stored.add("--dmc-is-stage-one", f.is_stage_one,
                   "Run only the first stage, which frees a channel of each head");
  table.stored.add("--dmc-cr", f.ratio, kRatios,
                   "Run only the second, whose target rises to this ratio (default 4)");
  table.stored.add("--dmc-finetune", f.is_stage_three, "Run only the third, which holds --dmc-cr");
  table.stored.add("--dmc-window-size", f.window, {1, 256},
                   "Newest tokens of a run in its mean (default 12)");
  table.stored.add("--dmc-init-val", f.offset, kDmcOffsets,
                   "The offset of both logits (default 5)");
  table.stored.add("--dmc-temp", f.temperature, {1e-3, 1e3},
                   "Temperature of the soft decisions (default 0.1)");
  table.stored.add(
      "--dmc-lr-multiplier", f.rate_multiplier, {1e-3, 1e6},
      "Learning rate of the rows that decide, over --lr (default 1, or more in a short retrofit)");
  table.unstored.add("--no-dmc", f.off, "Train a model from the first stage as a plain one");
}

DmcStep DmcRecipe::at(int64_t steps_done) const {
  const auto done = double(steps_done);
  if (steps_done < fade_end) return {1, std::max(0.0, 1 - done / (0.8 * double(fade_end)))};
  if (steps_done >= ramp_end) return {3, 0, ratio};
  return {2, 0, 1 + (ratio - 1) * (done - double(fade_end)) / double(ramp_end - fade_end)};
}

std::optional<DmcRecipe> choose_dmc_recipe(DmcTrainingFlags& f, int64_t steps) {
  if (!f.retrofit && !f.stage_steps.empty())
    refuse("--dmc-stage-iters goes with --dmc-retrofit; add that");
  if (!f.any()) return std::nullopt;
  if (f.off)
    refuse(
        "--no-dmc contradicts this run's --dmc- flags; leave it out, or start a new run with "
        "--finetune");
  if (f.retrofit ? f.ratio || f.is_stage_one || f.is_stage_three
                 : f.is_stage_one && f.is_stage_three)
    refuse(
        "--dmc-retrofit runs all three stages, and --dmc-is-stage-one, --dmc-cr and --dmc-finetune "
        "choose one; keep one of them");

  DmcRecipe recipe;
  recipe.settings = {float(f.offset.value_or(recipe.settings.offset)),
                     f.window.value_or(recipe.settings.window)};
  recipe.temperature = f.temperature.value_or(recipe.temperature);
  recipe.ratio = f.retrofit.value_or(f.ratio.value_or(recipe.ratio));
  if (!f.retrofit) {
    recipe.fade_end = f.is_stage_one ? steps : 0;
    recipe.ramp_end = f.is_stage_three ? 0 : steps;
    return recipe;
  }
  if (f.stage_steps.empty()) f.stage_steps = usual_stage_steps(steps);
  const Values lengths = split(f.stage_steps, ',');
  if (lengths.size() != 2)
    refuse("--dmc-stage-iters {:.40} is not two numbers of steps; write it as 250,6000",
           f.stage_steps);
  recipe.fade_end = integer_value("--dmc-stage-iters", lengths[0], kPositive);
  recipe.ramp_end = recipe.fade_end + integer_value("--dmc-stage-iters", lengths[1], kCount);
  if (recipe.ramp_end >= steps)
    refuse(
        "--dmc-stage-iters {} leaves none of the run's {} for the third stage; lower it, or "
        "lengthen the run",
        f.stage_steps, count_of(steps, "step"));
  return recipe;
}

// A sequence's compression is that of all its layers and tokens, and a key head's weights come from
// all its queries.
std::string why_not_dmc(const ModelSpec& spec, const Layout& layout) {
  if (layout.pipeline > 1) return "--pipeline-model-parallel-size";
  if (layout.context > 1) return "--context-parallel-size";
  if (layout.tensor > spec.heads().kv)
    return fmt::format("--tensor-model-parallel-size above the model's {}",
                       count_of(spec.heads().kv, "key head"));
  return "";
}

}  // namespace megalith
