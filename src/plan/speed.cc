#include "plan/speed.h"

namespace megalith {
namespace {

// The shares of the published peaks that a step reaches. The first two are fitted to MosaicML's
// benchmarks of MPT on A100s and H100s; a card with FP8 meets its power limit sooner. The rest are
// usual figures.
constexpr double kMatMulShare = 0.73, kPowerLimitedShare = 0.58, kFp8Share = 0.5,
                 kAttentionShare = 0.45;
constexpr double kMemoryShare = 0.8, kLinkShare = 0.8, kNetworkShare = 0.9;
constexpr double kLaunchSeconds = 3e-6;
// Bytes/s to the host, and the parameters that a rank's CPU cores update in a second.
constexpr double kToHost = 20e9, kHostUpdates = 0.5e9;
// Overlapped traffic still takes some of the GPU's cores and memory bandwidth.
constexpr double kNeverHidden = 0.1, kUnhiddenTensorTraffic = 0.4;

double peak_flops(const GpuModel& gpu, DType type) {
  return 1e12 * (type == DType::kF32 ? gpu.singles : gpu.halves);
}

double compute_seconds(const WorkByOperation& work, const GpuModel& gpu, DType type) {
  double seconds = 0;
  for (const auto& [name, each] : work) {
    const double share = name.ends_with(" FP8")          ? 2 * kFp8Share
                         : name.starts_with("Attention") ? kAttentionShare
                         : gpu.has_fp8                   ? kPowerLimitedShare
                                                         : kMatMulShare;
    const double computing = each.flops / (share * peak_flops(gpu, type));
    const double moving = each.bytes / (kMemoryShare * 1e9 * gpu.memory_bandwidth);
    // A roofline with a rounded corner. std::hypot would need a newer glibc than the wheel may.
    seconds +=
        std::sqrt(computing * computing + moving * moving) + double(each.calls) * kLaunchSeconds;
  }
  return seconds;
}

// A group's rings leave a node through the network ports of all its ranks there.
double bandwidth_of(Layout::Extent group, const Cluster& cluster) {
  const auto [size, stride] = group;
  const double within = kLinkShare * 1e9 * cluster.gpu.link_bandwidth;
  if (size * stride <= cluster.gpus_per_node) return within;
  const int on_a_node = std::max(1, cluster.gpus_per_node / stride);
  return std::min(within,
                  kNetworkShare * cluster.node_bandwidth * on_a_node / cluster.gpus_per_node);
}

// Between nodes, each rank sends through its own port.
double all_to_all_bandwidth(Layout::Extent group, const Cluster& cluster) {
  const bool is_on_a_node = group.size * group.stride <= cluster.gpus_per_node;
  return bandwidth_of(is_on_a_node ? group : Layout::Extent{group.size, cluster.gpus_per_node},
                      cluster);
}

}  // namespace

// The traffic inside layers and between stages adds to the step's time. Data-parallel traffic
// overlaps computation: the whole step's if it is sent with every micro-batch, and else one
// micro-batch's.
StepTime estimate_step(const MemoryPlanInput& plan_input, const WorkByOperation& work,
                       const Traffic& traffic, double bubble, int64_t trained_parameters,
                       const Cluster& cluster) {
  const Recipe& recipe = plan_input.recipe;
  const Layout& layout = recipe.layout;
  const auto micro_batches = double(recipe.micro_batches());
  const double compute = compute_seconds(work, cluster.gpu, recipe.type);
  const auto seconds = [&](int64_t bytes, Axis axis) {
    return double(bytes) / bandwidth_of(layout.extent(axis), cluster);
  };
  const double in_layers =
      seconds(traffic.tensor, Axis::kTensor) * (layout.overlap ? kUnhiddenTensorTraffic : 1) +
      double(traffic.context) / all_to_all_bandwidth(layout.extent(Axis::kContext), cluster) +
      seconds(traffic.expert, Axis::kExpert);
  const double pipeline =
      double(traffic.pipeline) /
      bandwidth_of(
          {layout.pipeline, layout.ranks() > cluster.gpus_per_node ? cluster.gpus_per_node : 1},
          cluster);
  const double data =
      seconds(traffic.data, Axis::kReplica) + seconds(traffic.expert_data, Axis::kExpertReplica);
  const double hidden = layout.zero_stage >= 2 ? compute : compute / micro_batches;
  const double own = double(trained_parameters) / layout.ranks();
  return {
      .compute = compute,
      .traffic = in_layers + pipeline + std::max(kNeverHidden * data, data - hidden),
      .bubble = (compute + in_layers + pipeline) * bubble / (1 - bubble),
      .offload =
          (layout.offload_optimizer ? own / kHostUpdates + 8 * micro_batches * own / kToHost : 0) +
          (layout.offload_weights ? 4 * micro_batches * own / kToHost : 0)};
}

SpeedEstimate speed_of(const ModelSpec& spec, const Recipe& recipe, double step_seconds,
                       const GpuModel& gpu) {
  const double speed = double(recipe.batch.full * recipe.sequence_length) / step_seconds;
  const double ranks = recipe.layout.ranks();
  const double samples = double(std::min(recipe.samples, recipe.iterations * recipe.batch.full));
  const double hours = samples * double(recipe.sequence_length) / speed / 3600;
  return {.tokens_per_second = speed,
          .tokens_per_gpu = speed / ranks,
          .mfu = speed / ranks * training_flops_per_token(spec, recipe.sequence_length) /
                 peak_flops(gpu, recipe.type),
          .days = hours / 24,
          .gpu_hours = hours * ranks};
}

}  // namespace megalith
