#include "train/preflight.h"

#include "base/log.h"
#include "base/os/machine.h"
#include "base/strings.h"
#include "comm/transport/socket.h"
#include "model/self_check.h"
#include "train/evaluate.h"

namespace megalith {
namespace {

bool offloads(const Layout& layout) { return layout.offload_optimizer || layout.offload_weights; }

// Ranks have different memory to spare, and only the first writes the log.
void warn_if_unrepeatable(World& world, const Backend& backend) {
  for (int rank = 0; const std::string& reason : world.gather(backend.why_unrepeatable())) {
    if (!reason.empty()) {
      return warn_of(
          "not-repeatable",
          "{}attention's gradients are summed in any order, so this run will not repeat bit for "
          "bit. {}. --deterministic-mode takes slower kernels that do",
          rank > 0 ? fmt::format("on rank {}, ", rank) : "", reason);
    }
    ++rank;
  }
}

void announce_layout(const Job& job, const MemoryPlan& plan) {
  const Layout& layout = job.recipe.layout;
  if (layout.ranks() > 1 || layout.zero_stage > 0 || offloads(layout)) {
    info("layout: {}", describe(layout, job.model.spec.layers()));
  }
  info("memory{}: {} ({} of model state, {} of activations){}",
       layout.ranks() > 1 ? " on rank 0" : "", human_bytes(plan.device()), human_bytes(plan.state),
       human_bytes(plan.activations + plan.scratch),
       offloads(layout) ? fmt::format(", and {} on the host", human_bytes(plan.host)) : "");
  if (job.recipe.rollouts &&
      (layout.offload_weights || (layout.zero_stage == 3 && layout.replicas() > 1))) {
    warn_of("slow",
            "sampling fetches all the weights again for each token; if they fit, use --zero-stage "
            "2 and no --offload-param");
  }
  constexpr double kWasteful = 0.4;
  if (const double bubble = pipeline_bubble(job.plan_input()); bubble > kWasteful) {
    warn_of(
        "slow",
        "the average stage will wait for {:.0f}% of each step; give the pipeline more than its {} "
        "micro-batches (--global-batch-size), or move layers off the last stage "
        "(--decoder-last-pipeline-num-layers)",
        100 * bubble, job.recipe.micro_batches());
  }
}

// The ranks on one host share its memory. Returns their bytes together, and how many they are.
std::pair<int64_t, int64_t> sum_over_host(World& world, int64_t bytes) {
  const std::string host = host_name() + " ";
  int64_t total = 0, ranks = 0;
  for (const std::string& claim : world.gather(host + std::to_string(bytes))) {
    if (!claim.starts_with(host)) continue;
    total += std::stoll(claim.substr(host.size()));
    ++ranks;
  }
  return {total, ranks};
}

void check_host_memory(World& world, int64_t bytes) {
  const int64_t free = available_memory();
  const auto [total, ranks] = sum_over_host(world, bytes);
  if (total <= free) return;
  throw Error(
      Status::kRefused, cause::kHostOom,
      fmt::format("this job needs {} of memory on {} for {}, and only {} is free; use a "
                  "higher --zero-stage, fewer ranks on a node or more nodes, or lower "
                  "--micro-batch-size",
                  human_bytes(total), host_name(), count_of(ranks, "rank"), human_bytes(free)));
}

}  // namespace

bool has_room_for_snapshot(World& world, const RankPlan& plan, const Backend& backend) {
  constexpr double kUsable = 0.9;  // The rest is for the data's pages and the writes.
  const int64_t free = available_memory();
  const int64_t needed =
      sum_over_host(world, backend.is_gpu() ? plan.memory.host : plan.memory.total()).first;
  if (Consensus(world).vote(double(needed) > kUsable * double(free)) == 0) return true;
  warn_of(
      "slow",
      "training will stand still for each save, since a node lacks the host memory for a copy of "
      "its state ({} on rank 0); --no-async-save asks for that",
      human_bytes(plan.snapshot_bytes));
  return false;
}

void preflight(const Job& job, const MemoryPlan& plan, Backend& backend) {
  announce_layout(job, plan);
  if (job.world.size() > 1 || offloads(job.recipe.layout)) {
    check_host_memory(job.world, backend.is_gpu() ? plan.host : plan.total());
  }
}

// The check runs without attention dropout, since the CPU cannot reproduce cuDNN's random masks.
void check_training(const Job& job, Backend& backend) {
  const Recipe& recipe = job.recipe;
  const auto train = [&](const Model& model) {
    StepRunner runner = make_self_check_runner(model, job.plan_input().step_shape());
    runner.queue_first_weights();
    for (int step = 0; step < recipe.kinds_of_step(); ++step) {
      runner.queue_gradients({.dropout = {recipe.dropout.embedding, recipe.dropout.hidden, 0}});
      runner.queue_update({.adam = recipe.adam, .learning_rate = 0.01, .weight_decay = 0.1});
      runner.finish();
    }
    if (recipe.dmc) {
      runner.set_dmc_step({.stage = 1});
      runner.queue_gradients({});
      runner.finish();
    }
    if (recipe.rollouts) decode_miniature(model);
  };
  check_device(backend, job.model.spec, recipe.type, train, recipe.fp8);
  if (backend.is_gpu()) warn_if_unrepeatable(job.world, backend);
}

}  // namespace megalith
