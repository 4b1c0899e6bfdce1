#include "train/memory/gpu_reserve.h"

namespace megalith {
namespace {

constexpr int64_t kContext = int64_t{2} << 30;

// A connection to a peer takes 12 MiB for each of up to 32 channels. Every communicator's rings
// and trees make two, and sending to a peer makes one more.
int64_t nccl_buffers(const Layout& layout) {
  constexpr int64_t kConnection = int64_t{32} * 12 << 20;
  // The two ends of a pipeline have a group of their own.
  const int communicators = (layout.ranks() > 1) + (layout.tensor > 1) + (layout.replicas() > 1) +
                            (layout.context > 1) + (layout.expert > 1) +
                            (layout.expert > 1 && layout.replicas() > layout.expert) +
                            2 * (layout.pipeline > 1);
  const int peers = std::min(layout.pipeline - 1, 2) + (layout.overlap ? layout.tensor - 1 : 0) +
                    layout.context - 1;
  return (2 * communicators + peers) * kConnection;
}

}  // namespace

GpuReserve reserve_for(const RankPlan& rank, const Layout& layout, const GpuOptions& options,
                       int64_t device_bytes) {
  GpuReserve reserve{kContext, kGemmWorkspaceBytes, 0, nccl_buffers(layout)};
  const int64_t spare = device_bytes - rank.memory.device() - reserve.total();
  const auto [tiles, any_order, repeatable] = rank.attention;
  if (options.attention == AttentionChoice::kUnfused) {
    reserve.attention = tiles;
  } else if (options.deterministic) {
    reserve.attention = std::max(tiles, repeatable <= spare ? repeatable : any_order);
  } else if (options.allow_nondeterministic) {
    reserve.attention = any_order;
  } else {
    reserve.attention = repeatable <= spare ? repeatable : any_order;
    reserve.deterministic_attention = repeatable > reserve.attention ? repeatable : 0;
    reserve.nondeterministic_attention = any_order < reserve.attention ? any_order : 0;
  }
  return reserve;
}

}  // namespace megalith
