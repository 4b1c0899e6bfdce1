#include "plan/planner.h"

#include <numeric>

#include "base/strings.h"
#include "checkpoint/load.h"

namespace megalith {
namespace {

RankPlan dry_run_stage(const MemoryPlanInput& plan_input, int stage) {
  const Layout& layout = plan_input.recipe.layout;
  Workspace dry(Workspace::Notes::kNone);
  return dry_run(plan_input, stage * layout.tensor * layout.data, dry);
}

GpuReserve reserve_on(const Target& target, const RankPlan& rank, const Layout& layout) {
  return target.gpu ? reserve_for(rank, layout, *target.gpu, target.bytes) : GpuReserve();
}

// The stages that may need the most: the two ends, and the earliest of those with the most blocks,
// which has the most micro-batches in flight.
std::vector<int> demanding_stages(const Layout& layout, int64_t blocks) {
  std::vector<int> counts(layout.pipeline);
  for (int unit = 1; unit <= blocks; ++unit) ++counts[layout.stage_of(unit)];
  std::vector<int> stages{0};
  for (const int stage :
       {int(std::ranges::max_element(counts) - counts.begin()), layout.pipeline - 1}) {
    if (stage > stages.back()) stages.push_back(stage);
  }
  return stages;
}

// A middle stage sends in both directions, and the end stages also reduce a tied embedding.
Traffic heaviest_traffic(const MemoryPlanInput& plan_input) {
  const Layout& layout = plan_input.recipe.layout;
  Traffic most;
  for (int stage = 0; stage < std::min(layout.pipeline, 2); ++stage) {
    const Traffic traffic = count_traffic(plan_input, stage * layout.tensor * layout.data);
    if (traffic.total() > most.total()) most = traffic;
  }
  return most;
}

struct Choice {
  int tensor, pipeline;
  bool interleaved, recomputes;
  int zero_stage, offloads;       // offloads: 1 for the optimizer, 2 for the weights too.
  int64_t recomputed_blocks = 0;  // In each chunk, if not all.
};

std::pair<LayoutFlags, std::string> flags_for(Choice choice, const MemoryPlanInput& plan_input) {
  LayoutFlags flags{.tensor = choice.tensor, .pipeline = choice.pipeline};
  Values words;
  const auto add = [&](bool wanted, const std::string& text) {
    if (wanted) words.push_back(text);
    return wanted;
  };
  // The flags are appended to the job's own command line, so they must also override its layout.
  const Layout& own = plan_input.recipe.layout;
  const std::optional<Fp8Settings>& fp8 = plan_input.recipe.fp8;
  add(choice.tensor > 1 || own.tensor > 1,
      fmt::format("--tensor-model-parallel-size {}", choice.tensor));
  const int64_t multiple = fp8 ? fp8->length_multiple(choice.tensor) : choice.tensor;
  flags.sequence_parallel =
      add(choice.tensor > 1 && plan_input.recipe.sequence_length % multiple == 0,
          "--sequence-parallel");
  add(choice.pipeline > 1 || own.pipeline > 1,
      fmt::format("--pipeline-model-parallel-size {}", choice.pipeline));
  if (choice.interleaved) {
    flags.blocks_per_chunk = ceil_div(plan_input.spec.layers(), 2 * choice.pipeline);
    add(true, fmt::format("--num-layers-per-virtual-pipeline-stage {}", *flags.blocks_per_chunk));
  } else if (own.chunks() > own.pipeline) {
    add(true, fmt::format("--num-layers-per-virtual-pipeline-stage {}", plan_input.spec.layers()));
  }
  flags.zero_stage = choice.zero_stage;
  add(choice.zero_stage > 0 || own.zero_stage > 0,
      fmt::format("--zero-stage {}", choice.zero_stage));
  flags.offload_optimizer = add(choice.offloads > 0, "--offload-optimizer");
  flags.offload_weights = add(choice.offloads > 1, "--offload-param");
  add(choice.recomputes, "--recompute-granularity full");
  add(choice.recomputed_blocks > 0,
      fmt::format("--recompute-method block --recompute-num-layers {}", choice.recomputed_blocks));
  return {flags, join(words, " ")};
}

// A pipeline's work is that of one stage that holds all the layers, divided among the stages.
StepTime time_of(const MemoryPlanInput& plan_input, const Traffic& traffic, double bubble,
                 const Cluster& cluster) {
  Recipe whole = plan_input.recipe;
  const Layout& layout = plan_input.recipe.layout;
  whole.layout.pipeline = 1;
  whole.layout.split_points.clear();
  whole.recomputed_blocks =
      std::min(plan_input.spec.layers(), whole.recomputed_blocks * layout.chunks());
  WorkByOperation work = count_work(plan_input.with(whole), 0);
  for (auto& [name, each] : work)
    each = {each.calls / layout.pipeline, each.flops / layout.pipeline,
            each.bytes / layout.pipeline};
  return estimate_step(plan_input, work, traffic, bubble, table_of(plan_input.spec).trained_count(),
                       cluster);
}

Candidate weigh(Choice choice, const MemoryPlanInput& base, const Search& search,
                bool is_timed = true) {
  const auto [flags, text] = flags_for(choice, base);
  Candidate candidate{base.recipe, text};
  Recipe& recipe = candidate.recipe;
  Values without_effect;
  recipe.layout =
      make_layout(flags, base.spec, recipe.sequence_length, search.ranks, without_effect);
  if (choice.recomputes)
    recipe.recomputed_blocks =
        choice.recomputed_blocks > 0 ? choice.recomputed_blocks : base.spec.layers();

  const MemoryPlanInput plan_input = base.with(recipe);
  for (const int stage : demanding_stages(recipe.layout, base.spec.layers())) {
    const RankPlan rank_plan = dry_run_stage(plan_input, stage);
    if (rank_plan.memory.device() <= candidate.memory.device()) continue;
    candidate.memory = rank_plan.memory;
    candidate.reserve = reserve_on(search.target, rank_plan, recipe.layout);
    if (candidate.memory.device() + candidate.reserve.total() > search.target.bytes)
      return candidate;
  }
  candidate.fits = true;
  if (!is_timed) return candidate;
  candidate.bubble = pipeline_bubble(plan_input);
  candidate.traffic = heaviest_traffic(plan_input);
  candidate.time = time_of(plan_input, candidate.traffic, candidate.bubble, search.target.cluster);
  return candidate;
}

// Lists the choices in the order of rising memory savings and rising cost in time, so only the
// first that fits needs to be evaluated.
std::vector<Choice> ladder(Choice choice, const Layout& own, const Search& search) {
  const int data_ranks = search.ranks / choice.tensor / choice.pipeline;
  std::vector<Choice> steps;
  // No flag switches offload off again.
  const int min_offloads = own.offload_weights ? 2 : own.offload_optimizer ? 1 : 0;
  const auto add = [&](int zero_stage, int offloads) {
    choice.offloads = std::max(offloads, min_offloads);
    choice.zero_stage = choice.offloads > 1 ? 3 : zero_stage;
    steps.push_back(choice);
  };
  // ZeRO 1 sends no more than plain data parallelism does.
  for (int stage = data_ranks > 1 ? 1 : 0; stage <= (data_ranks > 1 ? 3 : 0); ++stage)
    add(stage, 0);
  // Offload frees nothing if the device is the CPU.
  if (!choice.recomputes || !search.target.gpu) return steps;
  add(2, 1);
  add(3, 2);
  return steps;
}

bool is_better(const Candidate& a, const Candidate& b) {
  if (a.fits != b.fits) return a.fits;
  return a.fits ? a.time.total() < b.time.total() : a.memory.device() < b.memory.device();
}

// `choice` fits with every block recomputed. Returns it with as few as will do.
Choice recomputing_less(Choice choice, int64_t blocks, const MemoryPlanInput& base,
                        const Search& search) {
  int64_t too_few = 0, enough = blocks;
  while (enough - too_few > 1) {
    choice.recomputed_blocks = (too_few + enough) / 2;
    (weigh(choice, base, search, /*is_timed=*/false).fits ? enough : too_few) =
        choice.recomputed_blocks;
  }
  choice.recomputed_blocks = enough < blocks ? enough : 0;
  return choice;
}

Candidate best_for(int tensor, int pipeline, const MemoryPlanInput& base, const Search& search) {
  const bool can_interleave = pipeline > 1 && base.spec.layers() >= 2 * pipeline;
  std::vector<Candidate> weighed;
  std::vector<Choice> choices;
  for (const bool interleaved : {false, true}) {
    for (const bool recomputes : {false, true}) {
      if (interleaved && !can_interleave) break;
      for (const Choice choice :
           ladder({tensor, pipeline, interleaved, recomputes}, base.recipe.layout, search)) {
        choices.push_back(choice);
        if (!weighed.emplace_back(weigh(choice, base, search)).fits) continue;
        if (!recomputes || !search.tries_micro_batches || base.recipe.recomputed_blocks > 0) break;
        const int64_t blocks = ceil_div(base.spec.layers(), weighed.back().recipe.layout.chunks());
        choices.back() = recomputing_less(choice, blocks, base, search);
        weighed.back() = weigh(choices.back(), base, search);
        if (weighed.back().recipe.recomputed_blocks <= blocks / 4 || choice.offloads > 0) break;
      }
      // Recomputation is worth trying only if it avoids ZeRO stage 2 or 3.
      if (weighed.back().fits && weighed.back().recipe.layout.zero_stage <= 1) break;
    }
  }
  const auto best = std::ranges::min_element(weighed, is_better);
  if (!best->fits || !search.micro_batch_on || search.tries_micro_batches) return *best;
  Recipe recipe = base.recipe;
  recipe.micro_batch = micro_batch_of_run(base.with(best->recipe), search);
  return weigh(choices[best - weighed.begin()], base.with(recipe), search);
}

// A larger micro-batch saves traffic and launches, until it costs recomputation or a bubble.
Candidate best_micro_batch(int tensor, int pipeline, int64_t samples, const MemoryPlanInput& base,
                           const Search& search) {
  constexpr int64_t kAmpleTokens = 32768;
  constexpr double kWorthIt = 0.995;
  Recipe recipe = base.recipe;
  std::optional<Candidate> best;
  for (recipe.micro_batch = 1; recipe.micro_batch <= samples; ++recipe.micro_batch) {
    if (best && recipe.micro_batch * recipe.sequence_length > kAmpleTokens) break;
    if (samples % recipe.micro_batch != 0 ||
        (best && recipe.micro_batch < 2 * best->recipe.micro_batch))
      continue;
    Candidate candidate = best_for(tensor, pipeline, base.with(recipe), search);
    if (best && (!candidate.fits || candidate.time.total() > kWorthIt * best->time.total())) break;
    best = std::move(candidate);
    if (!best->fits) break;
  }
  return best.value();
}

}  // namespace

int64_t micro_batch_of_run(const MemoryPlanInput& plan_input, const Search& search) {
  if (!search.micro_batch_on) return plan_input.recipe.micro_batch;
  const Layout& layout = plan_input.recipe.layout;
  int64_t least = INT64_MAX;
  for (const int stage : demanding_stages(layout, plan_input.spec.layers()))
    least = std::min(least, search.micro_batch_on(plan_input, stage * layout.tensor * layout.data));
  return least;
}

Plan make_plan(const MemoryPlanInput& plan_input, const Target& target) {
  Plan plan{.recipe = plan_input.recipe,
            .bubble = pipeline_bubble(plan_input),
            .traffic = heaviest_traffic(plan_input)};
  for (int stage = 0; stage < plan_input.recipe.layout.pipeline; ++stage) {
    plan.stages.push_back(dry_run_stage(plan_input, stage));
  }
  const Layout& layout = plan_input.recipe.layout;
  for (const int stage : demanding_stages(layout, plan_input.spec.layers())) {
    WorkByOperation work = count_work(plan_input, stage * layout.tensor * layout.data);
    if (total_of(work).flops > total_of(plan.work).flops) plan.work = std::move(work);
  }
  // A stage with no blocks has no attention, so each category is taken at its maximum over stages.
  RankPlan most = *std::ranges::max_element(
      plan.stages, {}, [](const RankPlan& stage) { return stage.memory.device(); });
  most.attention = std::ranges::max_element(plan.stages, {}, [](const RankPlan& stage) {
                     return stage.attention.tiles;
                   })->attention;
  plan.reserve = reserve_on(target, most, layout);
  plan.time = time_of(plan_input, plan.traffic, plan.bubble, target.cluster);
  return plan;
}

std::vector<Candidate> search_layouts(const MemoryPlanInput& plan_input, const Search& search) {
  const int ranks = search.ranks;
  const BatchRamp& batch = plan_input.recipe.batch;
  const int64_t unit = std::gcd(batch.full, std::gcd(batch.start, batch.increment));
  std::vector<Candidate> found;
  for (int tensor = 1; tensor <= search.target.cluster.gpus_per_node; ++tensor) {
    if (ranks % tensor != 0 || !splits_evenly(plan_input.spec, tensor)) continue;
    const Recipe& own = plan_input.recipe;
    Layout appended = own.layout;  // The job's own switches stay on its command line.
    appended.tensor = tensor;
    if (own.rollouts && tensor > 1) break;
    if (own.fp8 && !why_not_fp8(*own.fp8, plan_input.spec, appended, own.sequence_length).empty())
      continue;
    for (int pipeline = 1; pipeline <= plan_input.spec.layers(); ++pipeline) {
      if (ranks / tensor % pipeline != 0 || (own.rollouts && pipeline > 1)) continue;
      const int64_t data = ranks / tensor / pipeline;
      Recipe recipe = plan_input.recipe;
      while (search.may_lower_micro_batch && recipe.micro_batch > 1 &&
             unit % (data * recipe.micro_batch) != 0)
        --recipe.micro_batch;
      if (unit % (data * recipe.micro_batch) != 0) continue;
      found.push_back(search.tries_micro_batches && search.may_lower_micro_batch
                          ? best_micro_batch(tensor, pipeline, unit / data, plan_input, search)
                          : best_for(tensor, pipeline, plan_input.with(recipe), search));
      if (search.states_global_batch || search.tries_micro_batches ||
          recipe.micro_batch != plan_input.recipe.micro_batch) {
        std::string& flags = found.back().flags;
        flags += fmt::format("{}--micro-batch-size {} --global-batch-size {}",
                             flags.empty() ? "" : " ", found.back().recipe.micro_batch, batch.full);
      }
    }
  }
  std::ranges::stable_sort(found, is_better);
  while (found.size() > 1 && !found.back().fits) found.pop_back();
  return found;
}

}  // namespace megalith
