// Chooses the implementation of each attention operation, and logs every fallback. It asks cuDNN
// for plans and queues nothing, so it also works without a device.
#pragma once

#include <map>
#include <set>

#include "backend/cuda/attention/sdpa_library.h"
#include "backend/gpu_options.h"

namespace megalith::cuda {

struct Route {
  std::optional<SdpaForm> form;  // Empty for our own kernels.
  SdpaPass pass = SdpaPass::kForward;
  int64_t bytes = 0;  // Of working memory, cuDNN's included.

  std::string describe() const;  // "cuDNN, ragged, repeatable"
};

// Picks one of cuDNN's kernels or our own, by shape, determinism and spare memory.
class AttentionRouter {
 public:
  AttentionRouter(const GpuOptions& options, std::unique_ptr<SdpaLibrary> cudnn)
      : options_(options), cudnn_(std::move(cudnn)), gpu_(cudnn_->gpu()) {}

  SdpaLibrary& cudnn() const { return *cudnn_; }

  // Chooses the backward kernel for a job that has `spare_bytes` for working memory. Other shapes
  // then use the same kernel if they can, so the start-up check tests the kernels that the job
  // uses.
  void choose_for_job(std::span<const Op> job, int64_t spare_bytes);
  // Says why that kernel is nondeterministic. Empty if it is not, or if the user allowed that.
  const std::string& why_unrepeatable() const { return why_unrepeatable_; }

  Route route(const op::Attention& op);
  Route route(const op::AttentionBackward& op);
  Route route(const op::CachedAttention& op);

 private:
  std::optional<std::string> obstacle(DType type, Heads heads, float soft_cap) const;
  const Route* job_route(const op::Attention& op) const;
  std::vector<Route> backward_routes(const op::Attention& op) const;
  // Both fill in the route's bytes, or return why cuDNN refuses it.
  std::optional<std::string> plan(const Sdpa& sdpa, const Arena& buffers, Route& route);
  std::optional<std::string> plan(const op::AttentionBackward& op, Route& route);
  Route fall_back(const std::string& reason, int64_t bytes);

  GpuOptions options_;
  std::unique_ptr<SdpaLibrary> cudnn_;
  GpuProperties gpu_;

  int64_t spare_bytes_ = INT64_MAX;
  std::map<int64_t, Route> job_routes_;  // Of its backward passes, by head size.
  bool job_has_dropout_ = false;
  std::string why_unrepeatable_;
  std::set<std::string> announced_;
};

}  // namespace megalith::cuda
