#include "plan/report.h"

#include <nlohmann/json.hpp>

#include "base/strings.h"

namespace megalith {
namespace {

// A rank's memory by kind. They add up to its total.
std::vector<std::pair<std::string, int64_t>> kinds(const RankPlan& rank) {
  const auto [weights, gradients, optimizer] = rank.state;
  return {{"weights", weights},
          {"gradients", gradients},
          {"optimizer", optimizer},
          {"buffers", rank.memory.state - weights - gradients - optimizer},
          {"activations", rank.memory.activations},
          {"scratch", rank.memory.scratch},
          {"host", rank.memory.host}};
}

int64_t most_on_a_device(const Plan& plan) {
  int64_t most = 0;
  for (const RankPlan& stage : plan.stages) most = std::max(most, stage.memory.device());
  return most;
}

std::string memory_table(const Plan& plan) {
  const int ranks = plan.recipe.layout.ranks() / plan.recipe.layout.pipeline;
  std::string text = fmt::format("{:<11}", "ranks");
  for (const auto& kind : kinds(plan.stages[0])) text += fmt::format("{:>12}", kind.first);
  text += fmt::format("{:>12}\n", "on device");
  for (int first = 0; const RankPlan& stage : plan.stages) {
    text += fmt::format("{:<11}", ranks == 1 ? std::to_string(first)
                                             : fmt::format("{}-{}", first, first + ranks - 1));
    for (const auto& kind : kinds(stage)) text += fmt::format("{:>12}", human_bytes(kind.second));
    text += fmt::format("{:>12}\n", human_bytes(stage.memory.device()));
    first += ranks;
  }
  return text;
}

bool fits(const Plan& plan, const Fit& fit) {
  return most_on_a_device(plan) + plan.reserve.total() <= fit.device_bytes;
}

std::string reserve_text(const GpuReserve& reserve) {
  std::string text = fmt::format(
      "\nA GPU also reserves up to {}: {} for attention, {} for cuBLASLt, {}and {} for CUDA.\n",
      human_bytes(reserve.total()), human_bytes(reserve.attention), human_bytes(reserve.cublaslt),
      reserve.nccl > 0 ? fmt::format("{} for NCCL, ", human_bytes(reserve.nccl)) : "",
      human_bytes(reserve.context));
  if (reserve.nondeterministic_attention > 0) {
    return text + fmt::format(
                      "Where that much is not free, attention takes up to {} and may sum its "
                      "gradients in any order.\n",
                      human_bytes(reserve.nondeterministic_attention));
  }
  if (reserve.deterministic_attention == 0) return text;
  return text + fmt::format(
                    "Attention may sum its gradients in any order: to repeat bit for bit, some "
                    "GPUs would take {}.\n",
                    human_bytes(reserve.deterministic_attention));
}

std::string rounded(double amount) {
  return amount < 100 ? fmt::format("{:.3g}", amount) : human_count(std::llround(amount));
}

std::string speed_text(const ModelSpec& spec, const Recipe& recipe, const StepTime& time,
                       const Cluster& cluster) {
  const SpeedEstimate speed = speed_of(spec, recipe, time.total(), cluster.gpu);
  return fmt::format(
      "Estimated: {:.3g} s a step, {} tokens/s ({} a GPU), an MFU of {:.0f}%.\n"
      "Its {} would take {} days, or {} GPU-hours.\n",
      time.total(), human_count(std::llround(speed.tokens_per_second)),
      human_count(std::llround(speed.tokens_per_gpu)), 100 * speed.mfu,
      count_of(recipe.iterations, "step"), rounded(speed.days), rounded(speed.gpu_hours));
}

std::string layouts_table(const ModelSpec& spec, const Fit& fit) {
  constexpr size_t kMostShown = 5;
  constexpr std::string_view kRow = "{:>3}{:>4}{}{:>6}{:>6}{:>5}{:>10}{:>8}{:>11}{:>7}";
  const bool has_context = std::ranges::any_of(
      fit.candidates, [](const Candidate& c) { return c.recipe.layout.context > 1; });
  const auto other_axes = [&](auto context, auto expert) {
    return (has_context ? fmt::format("{:>4}", context) : "") +
           (spec.first_experts() ? fmt::format("{:>4}", expert) : "");
  };
  std::string text = fmt::format(kRow, "TP", "PP", other_axes("CP", "EP"), "DP", "micro", "ZeRO",
                                 "recompute", "offload", "memory", "bubble") +
                     (fit.cluster ? " tok/s/GPU     days\n" : "   time\n");
  for (const Candidate& c :
       std::span(fit.candidates).first(std::min(kMostShown, fit.candidates.size()))) {
    const Layout& layout = c.recipe.layout;
    const int64_t recomputed =
        std::min(spec.layers(), c.recipe.recomputed_blocks * layout.chunks());
    text += fmt::format(
        kRow, layout.tensor, layout.pipeline, other_axes(layout.context, layout.expert),
        layout.data, c.recipe.micro_batch, layout.zero_stage,
        fmt::format("{}%", 100 * recomputed / spec.layers()),
        layout.offload_weights     ? "all"
        : layout.offload_optimizer ? "Adam"
                                   : "no",
        human_bytes(c.memory.device() + c.reserve.total()), fmt::format("{:.0f}%", 100 * c.bubble));
    if (fit.cluster) {
      const SpeedEstimate speed = speed_of(spec, c.recipe, c.time.total(), fit.cluster->gpu);
      text += fmt::format(" {:>9} {:>8}\n", human_count(std::llround(speed.tokens_per_gpu)),
                          rounded(speed.days));
    } else {
      text += fmt::format("{:>7.2f}\n", c.time.total() / fit.candidates[0].time.total());
    }
  }
  if (fit.candidates.size() > kMostShown)
    text += fmt::format("--json lists all {}, with their flags.\n", fit.candidates.size());
  return text;
}

std::string reason_for(const Fit& fit) {
  const Candidate& best = fit.candidates[0];
  const StepTime& time = best.time;
  Values costs;
  for (const auto& [seconds, what] : {std::pair(time.traffic, "waiting for other GPUs"),
                                      {time.bubble, "the pipeline's bubble"},
                                      {time.offload, "offload"}}) {
    if (const double share = 100 * seconds / time.total(); share >= 0.5)
      costs.push_back(fmt::format("{:.0f}% to {}", share, what));
  }
  const double lead =
      fit.candidates.size() > 1 ? 100 * (fit.candidates[1].time.total() / time.total() - 1) : 0;
  return fmt::format(
      "It is the {} that fits{}.\nIt {}, and loses {}.{}",
      fit.candidates.size() > 1 ? "fastest layout" : "only layout",
      fit.candidates.size() > 1 ? fmt::format(", {:.1f}% ahead of the next", lead) : "",
      best.recipe.recomputed_blocks > 0 ? "recomputes activations" : "needs no recomputation",
      costs.empty() ? "under 1% to other GPUs" : join(costs, " and "),
      best.recipe.layout.offload_optimizer
          ? fmt::format(" Each rank needs {} of host memory.", human_bytes(best.memory.host))
          : "");
}

std::string fit_text(const ModelSpec& spec, const Plan& plan, const Fit& fit) {
  std::string text = fmt::format("\nThis {} in {}.\n", fits(plan, fit) ? "fits" : "does not fit",
                                 human_bytes(fit.device_bytes));
  if (const auto& cluster = fit.cluster) {
    text +=
        fmt::format("The cluster has {} {} to a node, and {:g} Gb/s between nodes.\n",
                    cluster->gpus_per_node, cluster->gpu.name, cluster->node_bandwidth * 8 / 1e9);
    if (fits(plan, fit)) text += speed_text(spec, plan.recipe, plan.time, *cluster);
  }
  if (fit.candidates.empty()) return text + "No other layout can divide this batch.\n";
  if (fit.cluster && spec.first_experts())
    text +=
        "The estimates leave out the host's waits for the experts' counts, which cost most where a "
        "rank has many small experts.\n";
  const Candidate& best = fit.candidates[0];
  if (!best.fits) {
    return text + fmt::format(
                      "No layout fits. The least is {}, with {}. Add ranks (--world-size), use "
                      "--bf16, or lower --micro-batch-size or --seq-length.\n",
                      human_bytes(best.memory.device() + best.reserve.total()), best.flags);
  }
  text += fmt::format(
      "\nLayouts that fit at --global-batch-size {}, best first (times are estimates):\n",
      best.recipe.batch.full);
  return fmt::format("{}{}\n{}{}:\n\n  {}\n", text, layouts_table(spec, fit), reason_for(fit),
                     contains(fit.command, "--nnodes")
                         ? "\nRun this on each node, by srun or with --node-rank and --master-addr"
                         : "\nTo run it",
                     fit.command);
}

Json speed_json(const ModelSpec& spec, const Recipe& recipe, const StepTime& time,
                const Cluster& cluster) {
  const SpeedEstimate speed = speed_of(spec, recipe, time.total(), cluster.gpu);
  return {{"step_seconds", time.total()},
          {"tokens_per_second", speed.tokens_per_second},
          {"tokens_per_second_per_gpu", speed.tokens_per_gpu},
          {"mfu", speed.mfu},
          {"days", speed.days},
          {"gpu_hours", speed.gpu_hours}};
}

Json layout_json(const Recipe& recipe, double bubble, const Traffic& traffic,
                 const GpuReserve& reserve) {
  const Layout& layout = recipe.layout;
  return {{"tensor_parallel", layout.tensor},
          {"pipeline_parallel", layout.pipeline},
          {"context_parallel", layout.context},
          {"expert_parallel", layout.expert},
          {"data_parallel", layout.data},
          {"zero_stage", layout.zero_stage},
          {"recomputed_layers", recipe.recomputed_blocks},
          {"micro_batch_size", recipe.micro_batch},
          {"global_batch_size", recipe.batch.full},
          {"pipeline_bubble", bubble},
          {"bytes_sent", traffic.total()},
          {"reserve_bytes", reserve.total()},
          {"attention_workspace_bytes", reserve.attention},
          {"cublaslt_workspace_bytes", reserve.cublaslt},
          {"nccl_bytes", reserve.nccl},
          {"has_room_to_repeat", reserve.deterministic_attention == 0}};
}

}  // namespace

std::string plan_text(const Job& job, const Plan& plan, const std::optional<Fit>& fit) {
  const ModelSpec& spec = job.model.spec;
  const Recipe& recipe = plan.recipe;
  std::string text = fmt::format(
      "model: {} parameters in {}; {}\nlayout: {}{}\nstep: {} x {} tokens, as {} micro-batch{} of "
      "{} "
      "on each rank\n\n{}",
      human_count(plan.stages[0].parameters),
      recipe.precision() + (spec.four_bit ? " and 4 bits" : ""), describe(spec),
      describe(recipe.layout, spec.layers()),
      recipe.recomputed_blocks > 0 ? ", with recomputation" : "", recipe.batch.full,
      recipe.sequence_length, recipe.micro_batches(), recipe.micro_batches() == 1 ? "" : "es",
      recipe.micro_batch, memory_table(plan));
  if (const int64_t idle = spec.idle_parameters(); idle > 0)
    text += fmt::format("\nA token uses {} parameters.\n",
                        human_count(plan.stages[0].parameters - idle));
  if (plan.reserve.total() > 0) text += reserve_text(plan.reserve);
  if (const int64_t bytes = plan.stages[0].snapshot_bytes; bytes > 0)
    text += fmt::format("\nOf rank 0's host memory, {} is for saving in the background.\n",
                        human_bytes(bytes));
  if (job.order_bytes.stored > 0) {
    text += fmt::format("\nThe samples' order takes {} in the cache, and up to {} to build.\n",
                        human_bytes(job.order_bytes.stored), human_bytes(job.order_bytes.to_build));
  }
  const Work work = total_of(plan.work);
  text += fmt::format(
      "\nA rank runs up to {} operations a step, which take {:.4g} TFLOP and move {} or more.\n",
      human_count(work.calls), work.flops / 1e12, human_bytes(int64_t(work.bytes)));
  if (recipe.rollouts)
    text +=
        "Sampling comes on top of that. Its KV cache shares the activations' memory, and is "
        "counted there.\n";
  if (recipe.layout.ranks() > 1) {
    const Traffic& sent = plan.traffic;
    const auto if_any = [](int64_t bytes, std::string_view ranks) {
      return bytes > 0 ? fmt::format("{} to {} ranks, ", human_bytes(bytes), ranks) : "";
    };
    text += fmt::format(
        "A rank sends up to {} a step: {} to tensor ranks, {}{}{} to stages, {} to data ranks.\n",
        human_bytes(sent.total()), human_bytes(sent.tensor), if_any(sent.context, "context"),
        if_any(sent.expert, "expert"), human_bytes(sent.pipeline),
        human_bytes(sent.data + sent.expert_data));
  }
  if (recipe.layout.pipeline > 1) {
    text += fmt::format("The pipeline's bubble is {:.0f}% of a step.\n", 100 * plan.bubble);
  }
  return fit ? text + fit_text(spec, plan, *fit) : text;
}

Json plan_json(const Job& job, const Plan& plan, const std::optional<Fit>& fit) {
  const Layout& layout = plan.recipe.layout;
  Json json = layout_json(plan.recipe, plan.bubble, plan.traffic, plan.reserve);
  json["parameters"] = plan.stages[0].parameters;
  json["active_parameters"] = plan.stages[0].parameters - job.model.spec.idle_parameters();
  if (job.order_bytes.stored > 0)
    json["sample_order"] = {{"cache_bytes", job.order_bytes.stored},
                            {"build_bytes", job.order_bytes.to_build}};
  for (const auto& [name, work] : plan.work) {
    json["operations"].push_back(
        {{"name", name}, {"calls", work.calls}, {"flops", work.flops}, {"bytes", work.bytes}});
  }
  for (int rank = 0; rank < layout.ranks(); ++rank) {
    const int stage = layout.place_of(rank).stage.index;
    const MemoryPlan& memory = plan.stages[stage].memory;
    Json row = {{"rank", rank},
                {"stage", stage},
                {"snapshot_bytes", plan.stages[stage].snapshot_bytes},
                {"peak_bytes", memory.total()},
                {"device_bytes", memory.device()}};
    for (const auto& [kind, bytes] : kinds(plan.stages[stage])) row[kind + "_bytes"] = bytes;
    json["ranks"].push_back(std::move(row));
  }
  if (!fit) return json;
  json["fits"] = fits(plan, *fit);
  json["layouts"] = Json::array();
  if (fit->cluster)
    json["estimate"] = speed_json(job.model.spec, plan.recipe, plan.time, *fit->cluster);
  if (!fit->command.empty())
    json.update({{"command", fit->command},
                 {"reason", on_one_line(join(split(reason_for(*fit), '\n'), " "))}});
  for (const Candidate& candidate : fit->candidates) {
    if (!candidate.fits) continue;
    Json row =
        layout_json(candidate.recipe, candidate.bubble, candidate.traffic, candidate.reserve);
    row.update({{"flags", candidate.flags},
                {"device_bytes", candidate.memory.device()},
                {"host_bytes", candidate.memory.host},
                {"relative_time", candidate.time.total() / fit->candidates[0].time.total()}});
    if (fit->cluster)
      row["estimate"] = speed_json(job.model.spec, candidate.recipe, candidate.time, *fit->cluster);
    json["layouts"].push_back(std::move(row));
  }
  return json;
}

}  // namespace megalith
