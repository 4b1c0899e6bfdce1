#include "train/memory/memory_plan.h"

#include "base/timeline.h"
#include "checkpoint/native/write.h"
#include "checkpoint/reshard/shard_loader.h"

namespace megalith {

ModelOptions MemoryPlanInput::model_options() const {
  return {.type = recipe.type,
          .fp8 = recipe.fp8,
          .positions = recipe.sequence_length,
          .trainable = true,
          .init_std = recipe.init_std,
          .output_init_std = recipe.output_init_std};
}

StepShape MemoryPlanInput::step_shape() const {
  const BatchRamp& batch = recipe.batch;
  StepShape shape{recipe.sequence_length, recipe.micro_batch, batch.full, recipe.recomputed_blocks};
  shape.packed = packed;
  shape.z_loss = recipe.z_loss;
  shape.router_losses = recipe.router_losses;
  shape.dmc = recipe.dmc;
  shape.dpo_beta = recipe.dpo_beta;
  if (recipe.rollouts) shape.temperature = float(recipe.rollouts->sampling.temperature);
  for (int64_t size = batch.start; batch.increment > 0 && size < batch.full;
       size += batch.increment) {
    shape.smaller_batches.push_back(size);
  }
  return shape;
}

// The cache holds every sequence at its greatest length, so no rollout is ever cut or preempted.
CacheOptions MemoryPlanInput::cache_options() const {
  return {.slots = std::min(recipe.rollouts.value().batch, recipe.batch.full / recipe.layout.data),
          .positions = recipe.sequence_length,
          .in_training = true};
}

RankPlan dry_run(const MemoryPlanInput& plan_input, int rank, Workspace& dry) {
  const Recipe& recipe = plan_input.recipe;
  const Mesh mesh(recipe.layout, rank);
  const Model model(plan_input.spec, plan_input.model_options(), dry, mesh);
  StepRunner runner(model, plan_input.step_shape());
  { const ParamInitializer room_to_initialise(model.params()); }
  if (plan_input.loads) const TensorShardLoader room_to_load(model.params());
  const int64_t before = dry.host.used();
  if (plan_input.saves_in_background)
    const Snapshot kept(model.params(), saved_roles(model, plan_input.saves_optimizer));
  std::optional<ShardGatherer> room_to_save;
  if (plan_input.saves) room_to_save.emplace(model.params(), mesh);
  if (!plan_input.saves_in_background) room_to_save.reset();
  const int64_t snapshot_bytes = dry.host.used() - before;
  for (int step = 0; step < recipe.kinds_of_step(); ++step) {
    runner.queue_gradients({.dropout = recipe.dropout});
    runner.queue_update({.adam = recipe.adam});
  }
  runner.queue_loss();
  if (recipe.dmc && recipe.dmc->fade_end > 0) {  // The runner starts in the second stage.
    runner.set_dmc_step(recipe.dmc->at(0));
    runner.queue_gradients({.dropout = recipe.dropout});
  }
  if (recipe.rollouts) {
    const Arena::Scope scope(dry.activations), host_scope(dry.host);
    Decoder(model, plan_input.cache_options()).dry_run();
  }
  return {model.params().table().count(), model.params().bytes(), dry.peaks(),
          dry.attention_memory(), snapshot_bytes};
}

// Dry runs with one and with two micro-batches give the traffic for each step and each micro-batch.
Traffic count_traffic(const MemoryPlanInput& plan_input, int rank) {
  const Mesh mesh(plan_input.recipe.layout, rank);
  Workspace dry(Workspace::Notes::kNone);
  const Model model(plan_input.spec, plan_input.model_options(), dry, mesh);
  StepRunner runner(model, plan_input.step_shape());
  const auto sent = [](Group& group) { return static_cast<DryGroup&>(group).take_bytes_sent(); };
  const auto step = [&](int micro_batches) {
    runner.set_dry_run_micro_batches(micro_batches);
    runner.queue_gradients({});
    runner.queue_update({});
    return Traffic{sent(mesh.tensor()),   sent(mesh.pipeline()) + sent(mesh.ends()),
                   sent(mesh.replicas()), sent(mesh.context()),
                   sent(mesh.experts()),  sent(mesh.replicas(/*of_experts=*/true))};
  };
  const int64_t more = plan_input.recipe.micro_batches() - 1;
  const Traffic one = step(1), two = more > 0 ? step(2) : one;
  const auto all = [&](int64_t Traffic::*kind) {
    return one.*kind + more * (two.*kind - one.*kind);
  };
  return {all(&Traffic::tensor),  all(&Traffic::pipeline), all(&Traffic::data),
          all(&Traffic::context), all(&Traffic::expert),   all(&Traffic::expert_data)};
}

// As for traffic, a step of n micro-batches is (2 - n) steps of one, and (n - 1) steps of two.
WorkByOperation count_work(const MemoryPlanInput& plan_input, int rank) {
  const Recipe& recipe = plan_input.recipe;
  const Mesh mesh(recipe.layout, rank);
  Workspace dry(Workspace::Notes::kNone);
  const Model model(plan_input.spec, plan_input.model_options(), dry, mesh);
  StepRunner runner(model, plan_input.step_shape());
  runner.queue_update({});  // So that delayed scaling has a history.
  WorkByOperation all;
  const auto add_steps = [&](int micro_batches, int64_t times) {
    dry.observer = [&all, times](const Op& op) {
      const Activity activity = activity_of(op);
      // The calls of one kind count together whatever their sizes, but FP8 has a speed of its own.
      Work& work = all[activity.name.substr(0, activity.name.find(' ')) +
                       (activity.name.ends_with(" FP8") ? " FP8" : "")];
      work.calls += times;
      work.flops += double(times) * activity.flops;
      work.bytes += double(times) * activity.bytes;
    };
    runner.set_dry_run_micro_batches(micro_batches);
    runner.queue_gradients({.dropout = recipe.dropout});
    runner.queue_update({});
  };
  add_steps(1, 2 - recipe.micro_batches());
  if (recipe.micro_batches() > 1) add_steps(2, recipe.micro_batches() - 1);
  return all;
}

Work total_of(const WorkByOperation& work) {
  Work total;
  for (const auto& [name, each] : work)
    total = {total.calls + each.calls, total.flops + each.flops, total.bytes + each.bytes};
  return total;
}

double pipeline_bubble(const MemoryPlanInput& plan_input) {
  const Recipe& recipe = plan_input.recipe;
  if (recipe.layout.pipeline == 1) return 0;
  return schedule_for(plan_input.spec, recipe.layout, 0, int(recipe.micro_batches()), true).bubble;
}

}  // namespace megalith
