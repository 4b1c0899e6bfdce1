#include "backend/cuda/attention/router.h"

#include "backend/attention_tiles.h"
#include "base/log.h"
#include "base/strings.h"

namespace megalith::cuda {
namespace {

using enum SdpaForm;
using enum SdpaPass;

constexpr const char* kHasKeyBias = "it would hold all the scores to train DMC's mask";

// A forward pass that must know its backward pass's route has no gradients yet. Only shapes count.
op::AttentionBackward backward_of(const op::Attention& op) {
  return {op, op.out, {0, op.qkv.type(), op.qkv.shape(), Memory::kDevice}};
}

}  // namespace

std::string Route::describe() const {
  constexpr std::array kForms{"dense", "masked", "ragged", "paged"};
  constexpr std::array kPasses{"", ", in any order", ", repeatable",
                               ", repeatable in linear memory"};
  if (!form) return "our own kernels";
  return fmt::format("cuDNN, {}{}", kForms.at(size_t(*form)), kPasses.at(size_t(pass)));
}

std::optional<std::string> AttentionRouter::obstacle(DType type, Heads heads,
                                                     float soft_cap) const {
  if (options_.attention == AttentionChoice::kUnfused) return "--attention-backend unfused";
  if (type == DType::kF32) return "it has no fp32 form (--bf16 is far faster)";
  if (heads.size % 8 != 0) return fmt::format("the head size {} is no multiple of 8", heads.size);
  if (soft_cap > 0) return "the model caps its scores";
  return std::nullopt;
}

Route AttentionRouter::fall_back(const std::string& reason, int64_t bytes) {
  if (options_.attention == AttentionChoice::kFused) {
    refuse(
        "--attention-backend fused: cuDNN cannot do this attention, because {}; leave the flag out",
        reason);
  }
  if (options_.attention == AttentionChoice::kAuto && announced_.insert(reason).second)
    warn_of("slow", "attention uses our slower kernels and not cuDNN, because {}", reason);
  return {.bytes = bytes};
}

std::optional<std::string> AttentionRouter::plan(const Sdpa& sdpa, const Arena& buffers,
                                                 Route& route) {
  const GraphPlan& plan = cudnn_->plan(sdpa.graph);
  route.bytes = std::max(route.bytes, buffers.peak() + round_up(plan.workspace_bytes, kAlignment));
  if (!plan.refusal) return std::nullopt;
  return fmt::format("it refuses this {} pass with heads of {} on sm_{} ({:.300})",
                     sdpa.graph.pass == kForward ? "forward" : "backward",
                     sdpa.graph.operands.at(kQ).sizes[3], gpu_.sm, *plan.refusal);
}

std::optional<std::string> AttentionRouter::plan(const op::AttentionBackward& op, Route& route) {
  Arena buffers = Arena::counting(Memory::kDevice);
  const Sdpa sdpa = describe_sdpa(op, route.form.value(), route.pass, gpu_, buffers);
  return plan(sdpa, buffers, route);
}

const Route* AttentionRouter::job_route(const op::Attention& op) const {
  const auto found = job_routes_.find(op.heads.size);
  return found == job_routes_.end() ? nullptr : &found->second;
}

// Best first.
std::vector<Route> AttentionRouter::backward_routes(const op::Attention& op) const {
  const bool packed = bool(op.attention_mask.first_key);
  std::vector<Route> routes;
  // NVIDIA's own Transformer Engine does not rely on the older kernels being deterministic.
  if (!options_.allow_nondeterministic && (!options_.deterministic || gpu_.has_own_kernels())) {
    // Ragged sequences would each keep the scores of a whole row, so those take the mask.
    if (!gpu_.is_blackwell()) routes.push_back({packed ? kMasked : kDense, kKeptScores});
    if (gpu_.is_blackwell() || (gpu_.is_hopper() && gpu_.cudnn >= 92500)) {
      // Keeping the scores is faster, but not where it brings a mask or takes gigabytes.
      const int64_t scores = op.log_sums.size() * op.attention_mask.sequence_length;
      routes.insert(packed || scores > INT32_MAX ? routes.begin() : routes.end(),
                    {packed ? kRagged : kDense, kOrdered});
    }
  }
  if (!options_.deterministic) {
    routes.push_back({packed ? kRagged : kDense, kAnyOrder});
    if (packed) routes.push_back({kMasked, kAnyOrder});
  }
  const Route* job = job_route(op);
  const auto preferred = std::ranges::find_if(routes, [&](const Route& route) {
    return job && route.form == job->form && route.pass == job->pass;
  });
  if (preferred != routes.end()) std::rotate(routes.begin(), preferred, preferred + 1);
  return routes;
}

Route AttentionRouter::route(const op::AttentionBackward& op) {
  const op::Attention& forward = op.forward;
  const int64_t tile_bytes = TileBuffers::bytes(forward, /*backward=*/true);
  if (forward.key_bias) return fall_back(kHasKeyBias, tile_bytes);
  if (const Route* job = job_route(forward); job && !job->form) return {.bytes = tile_bytes};
  if (const auto reason = obstacle(forward.qkv.type(), forward.heads, forward.soft_cap))
    return fall_back(*reason, tile_bytes);

  std::string reason = fmt::format("its backward pass is not known to repeat on sm_{}", gpu_.sm);
  std::string against_repeating;
  std::optional<Route> best;  // The first that fits, or else the smallest.
  for (Route route : backward_routes(forward)) {
    std::optional<std::string> refusal = plan(op, route);
    // cuDNN draws its own dropout, so with dropout it must do both passes or neither.
    if (Route paired{route.form}; !refusal && forward.dropout) refusal = plan({forward}, paired);
    if (refusal && !best) reason = *refusal;
    if (!refusal && (!best || route.bytes < best->bytes)) {
      best = route;
      if (route.bytes <= spare_bytes_) break;
      reason = fmt::format("its backward pass would take {} of workspace, and {} is left",
                           human_bytes(route.bytes), human_bytes(spare_bytes_));
    }
    if (route.pass != kAnyOrder) against_repeating = reason;
  }
  if (!best || best->bytes > std::max(spare_bytes_, tile_bytes))
    return fall_back(reason + (options_.deterministic ? " (--deterministic-mode)" : ""),
                     tile_bytes);
  if (best->pass == kAnyOrder && !against_repeating.empty() && why_unrepeatable_.empty()) {
    why_unrepeatable_ = forward.dropout && gpu_.is_blackwell()
                            ? "On this GPU cuDNN repeats only with --attention-dropout 0"
                            : "cuDNN cannot repeat here, because " + against_repeating;
  }
  return *best;
}

Route AttentionRouter::route(const op::Attention& op) {
  const int64_t tile_bytes = TileBuffers::bytes(op, /*backward=*/false);
  if (op.key_bias) return fall_back(kHasKeyBias, tile_bytes);
  if (const auto reason = obstacle(op.qkv.type(), op.heads, op.soft_cap))
    return fall_back(*reason, tile_bytes);

  std::vector<std::optional<SdpaForm>> forms{kDense};
  if (op.attention_mask.first_key) forms = {kRagged, kMasked};
  if (op.dropout) {
    forms = {route(backward_of(op)).form};
  } else if (const Route* job = job_route(op);
             job && job_has_dropout_ && (!job->form || std::ranges::count(forms, job->form))) {
    forms = {job->form};  // So that the start-up check, which has no dropout, covers the job.
  }
  if (!forms[0]) return {.bytes = tile_bytes};

  std::optional<std::string> refusal;
  for (const std::optional<SdpaForm> form : forms) {
    Route route{form};
    refusal = plan({op}, route);
    if (!refusal) return route;
  }
  return fall_back(refusal.value(), tile_bytes);
}

Route AttentionRouter::route(const op::CachedAttention& op) {
  // With DMC a token's own key is not in the cache. That is no fallback, so nothing is said.
  if (op.cache_positions || !op.token_slots.host_slots) return {};
  if (const auto reason = obstacle(op.qkv.type(), op.heads, op.soft_cap))
    return fall_back(*reason, 0);
  if (op.sinks) return fall_back("the model has attention sinks", 0);
  Route route{kPaged};
  for (const Chunks chunks : {Chunks::kOfPrompts, Chunks::kOfOneToken}) {
    Arena buffers = Arena::counting(Memory::kDevice);
    const Sdpa sdpa = describe_sdpa(op, chunks, buffers);
    if (const auto refusal = plan(sdpa, buffers, route)) return fall_back(*refusal, 0);
  }
  return route;
}

void AttentionRouter::choose_for_job(std::span<const Op> job, int64_t spare_bytes) {
  spare_bytes_ = std::max<int64_t>(spare_bytes, 0);
  job_routes_.clear();
  job_has_dropout_ = false;
  why_unrepeatable_.clear();
  for (const Op& op : job) {
    const auto* backward = std::get_if<op::AttentionBackward>(&op);
    if (!backward || backward->forward.key_bias || job_route(backward->forward)) continue;
    const Route chosen = route(*backward);
    const int64_t size = backward->forward.heads.size;
    const bool doubtful = chosen.pass == kKeptScores && !gpu_.has_own_kernels();
    info("attention{}: {}, with {} of workspace{}",
         job_routes_.empty() ? "" : fmt::format(" with heads of {}", size), chosen.describe(),
         human_bytes(chosen.bytes),
         doubtful ? "; NVIDIA does not vouch that it repeats on this GPU, and --deterministic-mode "
                    "makes sure"
                  : "");
    job_routes_[size] = chosen;
    job_has_dropout_ = bool(backward->forward.dropout);
  }
}

}  // namespace megalith::cuda
