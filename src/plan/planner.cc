#include "plan/planner.h"

#include <numeric>

#include "base/strings.h"
#include "checkpoint/load.h"

namespace megalith {
namespace {

RankPlan dry_run_stage(const MemoryPlanInput& plan_input, int stage) {
  const Layout& layout = plan_input.recipe.layout;
  Workspace dry(Workspace::Notes::kNone);
  return dry_run(plan_input, layout.first_rank_of(stage), dry);
}

GpuReserve reserve_on(const Target& target, const RankPlan& rank, const Layout& layout) {
  return target.gpu ? reserve_for(rank, layout, *target.gpu, target.bytes) : GpuReserve();
}

// The stages that may need the most: the two ends, and the earliest with each mix of layers, which
// has the most micro-batches in flight.
std::vector<int> demanding_stages(const Layout& layout, const ModelSpec& spec) {
  std::vector<std::array<int, 3>> mixes(layout.pipeline);
  for (int unit = 1; const LayerSpec& layer : spec.blocks) {
    auto& [blocks, experts, delta_nets] = mixes[layout.stage_of(unit++)];
    ++blocks;
    experts += layer.experts ? 1 : 0;
    delta_nets += layer.delta_net ? 1 : 0;
  }
  std::vector<int> stages;
  for (int stage = 0; stage < layout.pipeline; ++stage) {
    if (stage == layout.pipeline - 1 ||
        std::ranges::find(mixes, mixes[stage]) == mixes.begin() + stage)
      stages.push_back(stage);
  }
  return stages;
}

// A middle stage sends in both directions, and the end stages also reduce a tied embedding.
Traffic heaviest_traffic(const MemoryPlanInput& plan_input) {
  const Layout& layout = plan_input.recipe.layout;
  std::vector<int> stages = demanding_stages(layout, plan_input.spec);
  if (layout.pipeline > 2 && stages[1] > 1) stages.push_back(1);
  Traffic most;
  for (const int stage : stages) {
    const Traffic traffic = count_traffic(plan_input, layout.first_rank_of(stage));
    if (traffic.total() > most.total()) most = traffic;
  }
  return most;
}

struct Axes {
  int tensor = 1, pipeline = 1, context = 1, expert = 1;
};

struct Choice : Axes {
  bool interleaved, recomputes;
  int zero_stage, offloads;       // offloads: 1 for the optimizer, 2 for the weights too.
  int64_t recomputed_blocks = 0;  // In each chunk, if not all.
};

std::pair<LayoutFlags, std::string> flags_for(Choice choice, const MemoryPlanInput& plan_input) {
  LayoutFlags flags{.tensor = choice.tensor,
                    .pipeline = choice.pipeline,
                    .context = choice.context,
                    .expert = choice.expert};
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
  const int64_t multiple =
      choice.context * (fp8 ? fp8->length_multiple(choice.tensor) : choice.tensor);
  flags.sequence_parallel =
      add(choice.tensor > 1 && plan_input.recipe.sequence_length % multiple == 0,
          "--sequence-parallel");
  add(choice.pipeline > 1 || own.pipeline > 1,
      fmt::format("--pipeline-model-parallel-size {}", choice.pipeline));
  add(choice.context > 1 || own.context > 1,
      fmt::format("--context-parallel-size {}", choice.context));
  // Tensor ranks may hide the job's own flags for experts, so those are then always replaced.
  const bool has_tensor_ranks =
      plan_input.spec.first_experts() && (choice.tensor > 1 || own.tensor > 1);
  add(choice.expert > 1 || own.expert > 1 || has_tensor_ranks,
      fmt::format("--expert-model-parallel-size {}", choice.expert));
  add(has_tensor_ranks || own.expert > 1,
      fmt::format("--expert-tensor-parallel-size {}", choice.tensor));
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
  for (const int stage : demanding_stages(recipe.layout, base.spec)) {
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
  const int replicas = search.ranks / choice.tensor / choice.pipeline;
  std::vector<Choice> steps;
  // No flag switches offload off again.
  const int min_offloads = own.offload_weights ? 2 : own.offload_optimizer ? 1 : 0;
  const auto add = [&](int zero_stage, int offloads) {
    choice.offloads = std::max(offloads, min_offloads);
    choice.zero_stage = choice.offloads > 1 ? 3 : zero_stage;
    steps.push_back(choice);
  };
  // ZeRO 1 sends no more than plain data parallelism does.
  for (int stage = replicas > 1 ? 1 : 0; stage <= (replicas > 1 ? 3 : 0); ++stage) add(stage, 0);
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

Candidate best_for(Axes axes, const MemoryPlanInput& base, const Search& search) {
  const bool can_interleave = axes.pipeline > 1 && base.spec.layers() >= 2 * axes.pipeline;
  std::vector<Candidate> weighed;
  std::vector<Choice> choices;
  // A step that is too large even with recomputation need not be tried in its other forms.
  const std::vector<Choice> leanest = ladder({axes, false, true}, base.recipe.layout, search);
  const auto too_large = std::find_if(leanest.begin(), leanest.end() - 1,
                                      [&](Choice choice) {
                                        return weigh(choice, base, search, /*is_timed=*/false).fits;
                                      }) -
                         leanest.begin();
  for (const bool interleaved : {false, true}) {
    for (const bool recomputes : {false, true}) {
      if (interleaved && !can_interleave) break;
      const std::vector<Choice> steps =
          ladder({axes, interleaved, recomputes}, base.recipe.layout, search);
      if (too_large >= std::ssize(steps)) continue;
      for (const Choice choice : std::span(steps).subspan(too_large)) {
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
Candidate best_micro_batch(Axes axes, int64_t samples, const MemoryPlanInput& base,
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
    Candidate candidate = best_for(axes, base.with(recipe), search);
    if (best && (!candidate.fits || candidate.time.total() > kWorthIt * best->time.total())) break;
    best = std::move(candidate);
    if (!best->fits) break;
  }
  return best.value();
}

// Whether the model, the sequence and the job's own switches allow these axes.
bool is_possible(Axes axes, const MemoryPlanInput& plan_input) {
  const Recipe& own = plan_input.recipe;
  Layout appended = own.layout;  // The job's own switches stay on its command line.
  appended.tensor = axes.tensor;
  appended.context = axes.context;
  appended.pipeline = axes.pipeline;
  const bool splits_tokens = appended.sequence_parallel || appended.overlap;
  return splits_evenly(plan_input.spec, axes.tensor) &&
         why_not_split_heads(plan_input.spec, int64_t{axes.tensor} * axes.context).empty() &&
         own.sequence_length % (int64_t{axes.context} * (splits_tokens ? axes.tensor : 1)) == 0 &&
         (!own.rollouts || axes.tensor * axes.pipeline * axes.context == 1) &&
         (!own.dmc || why_not_dmc(plan_input.spec, appended).empty()) &&
         (!own.fp8 ||
          why_not_fp8(*own.fp8, plan_input.spec, appended, own.sequence_length).empty());
}

// The ways to divide the ranks, but for the experts.
std::vector<Axes> factorings(const MemoryPlanInput& plan_input, const Search& search) {
  constexpr int64_t kFewestTokens = 8192;  // For a context rank. Fewer do not pay for its traffic.
  const Recipe& own = plan_input.recipe;
  const int64_t most_context =
      std::max<int64_t>(own.layout.context, own.sequence_length / kFewestTokens);
  std::vector<Axes> all;
  for (int tensor = 1; tensor <= search.target.cluster.gpus_per_node; ++tensor) {
    for (int pipeline = 1; pipeline <= plan_input.spec.layers(); ++pipeline) {
      for (int context = 1; context <= most_context && tensor * pipeline * context <= search.ranks;
           ++context) {
        const Axes axes{tensor, pipeline, context};
        if (search.ranks % (tensor * pipeline * context) == 0 && is_possible(axes, plan_input))
          all.push_back(axes);
      }
    }
  }
  return all;
}

// Fewer expert ranks send less and need more memory, so the search ends where that runs out.
Candidate best_expert_ranks(Axes axes, const MemoryPlanInput& base, const Search& search,
                            const std::function<Candidate(Axes)>& best_of) {
  const std::optional<ExpertsSpec> experts = base.spec.first_experts();
  const int64_t most = experts && !base.recipe.rollouts
                           ? std::gcd(experts->count, search.ranks / axes.tensor / axes.pipeline)
                           : 1;
  std::optional<Candidate> best;
  for (axes.expert = int(most); axes.expert > 0; --axes.expert) {
    if (most % axes.expert != 0) continue;
    const Candidate next = best_of(axes);
    const bool offloads =
        next.recipe.layout.offload_optimizer && !base.recipe.layout.offload_optimizer;
    if (!best || !is_better(*best, next)) best = next;
    if (!next.fits || offloads) break;
  }
  return best.value();
}

}  // namespace

int64_t micro_batch_of_run(const MemoryPlanInput& plan_input, const Search& search) {
  if (!search.micro_batch_on) return plan_input.recipe.micro_batch;
  const Layout& layout = plan_input.recipe.layout;
  int64_t least = INT64_MAX;
  for (const int stage : demanding_stages(layout, plan_input.spec))
    least = std::min(least, search.micro_batch_on(plan_input, layout.first_rank_of(stage)));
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
  for (const int stage : demanding_stages(layout, plan_input.spec)) {
    WorkByOperation work = count_work(plan_input, layout.first_rank_of(stage));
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
  const BatchRamp& batch = plan_input.recipe.batch;
  const int64_t unit = std::gcd(batch.full, std::gcd(batch.start, batch.increment));
  std::vector<Candidate> found;
  for (const Axes axes : factorings(plan_input, search)) {
    const int64_t data = search.ranks / axes.tensor / axes.pipeline / axes.context;
    Recipe recipe = plan_input.recipe;
    while (search.may_lower_micro_batch && recipe.micro_batch > 1 &&
           unit % (data * recipe.micro_batch) != 0)
      --recipe.micro_batch;
    if (unit % (data * recipe.micro_batch) != 0) continue;
    found.push_back(best_expert_ranks(axes, plan_input, search, [&](Axes all) {
      return search.tries_micro_batches && search.may_lower_micro_batch
                 ? best_micro_batch(all, unit / data, plan_input, search)
                 : best_for(all, plan_input.with(recipe), search);
    }));
    if (search.states_global_batch || search.tries_micro_batches ||
        recipe.micro_batch != plan_input.recipe.micro_batch) {
      std::string& flags = found.back().flags;
      flags += fmt::format("{}--micro-batch-size {} --global-batch-size {}",
                           flags.empty() ? "" : " ", found.back().recipe.micro_batch, batch.full);
    }
  }
  std::ranges::stable_sort(found, is_better);
  while (found.size() > 1 && !found.back().fits) found.pop_back();
  return found;
}

}  // namespace megalith
