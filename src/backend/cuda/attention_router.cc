#include "backend/cuda/attention_router.h"

#include <mutex>
#include <set>

#include "backend/cuda/kernels.h"
#include "base/log.h"

namespace megalith::cuda {

std::optional<std::string> AttentionRouter::obstacle(const op::Attention& op, bool backward) {
  if (op.qkv.type() == DType::kF32) return "it has no fp32 form (--bf16 is far faster)";
  if (op.heads.size % 8 != 0)
    return fmt::format("the head size {} is no multiple of 8", op.heads.size);
  if (op.visibility.first_key) return "the sequences hold packed documents";
  if (op.visibility.sequence_length == 1) return "the sequences have one token";

  if (!cudnn_) cudnn_ = open_cudnn();
  const SdpaLayout layout = describe_sdpa(op).layout;
  if (auto reason = cudnn_->plan(layout, SdpaPass::kForward)) return reason;
  // cuDNN draws its own dropout, so with dropout it must do both passes or neither.
  if (!backward && !op.dropout) return std::nullopt;
  auto reason = cudnn_->plan(layout, backward_pass());
  if (reason && !cudnn_->plan(layout, SdpaPass::kAnyBackward)) {
    refuse(
        "cuDNN has no repeatable plan for attention's backward pass here ({}); add "
        "--allow-nondeterministic, or --attention-backend unfused for our slower kernel",
        *reason);
  }
  return reason;
}

bool AttentionRouter::fuses(const op::Attention& op, bool backward) {
  if (options_.attention == AttentionChoice::kUnfused) return false;
  const std::optional<std::string> reason = obstacle(op, backward);
  if (!reason) return true;
  if (options_.attention == AttentionChoice::kFused) {
    refuse(
        "--attention-backend fused: cuDNN cannot do this attention, because {}; leave the flag out",
        *reason);
  }
  static std::set<std::string> announced;  // Once for the process, whichever queue asks.
  static std::mutex mutex;
  if (const std::lock_guard lock(mutex); announced.insert(*reason).second) {
    warn("attention uses our slower kernel and not cuDNN, because {}", *reason);
  }
  return false;
}

void AttentionRouter::run(const op::Attention& op, Stream& stream) {
  if (!fuses(op, /*backward=*/false)) return execute(op, stream);
  cudnn_->run(describe_sdpa(op), SdpaPass::kForward, stream);
}

void AttentionRouter::run(const op::AttentionBackward& op, Stream& stream) {
  if (!fuses(op.forward, /*backward=*/true)) return execute(op, stream);
  try {
    cudnn_->run(describe_sdpa(op), backward_pass(), stream);
  } catch (const Error& error) {
    if (error.cause() != cause::kGpuOom || options_.allow_nondeterministic) throw;
    throw Error(
        error.status(), error.cause(),
        fmt::format(
            "{}. This is for cuDNN's repeatable backward pass, whose memory grows with the square "
            "of the length; --allow-nondeterministic does without it",
            error.what()));
  }
}

}  // namespace megalith::cuda
