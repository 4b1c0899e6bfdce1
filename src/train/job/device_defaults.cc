// The defaults of a Job that depend on its device: the precision and the micro-batch size. Both are
// stored in checkpoints, so a resumed run does not choose them again.
#include "backend/gpu_loader.h"
#include "base/log.h"
#include "checkpoint/precision.h"
#include "train/job/job.h"
#include "train/job/micro_batch.h"

namespace megalith {

// `plan` assumes GPUs, whatever machine it runs on.
bool Job::on_gpu() const {
  if (device_) return device_->is_gpu();
  if (config.common.device != Device::kAuto) return config.common.device == Device::kCuda;
  return purpose == Purpose::kPlan || gpu_count() > 0;
}

// FP8 has no choice but bf16 around its matmuls.
std::string Job::gpu_precision() const {
  return source && is_hurt_by_bf16(*source) && !config.fp8.gradient_type ? "fp16" : "bf16";
}

void Job::choose_precision() {
  // A run that another trainer began keeps that trainer's default, as its configs do.
  const bool is_new = !resumes() && !(source && source->foreign_state() && !takes_only_weights_);
  const bool is_ours = is_new && given.fp32 == Fp32::kUnsaid;
  if (is_ours && on_gpu() && assume("--" + gpu_precision(), {}, "the default on a GPU"))
    info("precision: {}, the default on a GPU; --fp32 asks for fp32", gpu_precision());
  const Fp8Flags& fp8 = config.fp8;
  if (fp8.gradient_type && on_gpu() && given.fp32 == Fp32::kUnsaid)
    assume("--bf16", {}, "the default beside FP8");
  assume("--fp32", {}, "default");
  if (fp8.gradient_type && config.precision.fp32 && on_gpu())
    refuse("on a GPU, FP8 needs bf16 around its matmuls; add --bf16");
  if (fp8.gradient_type && device_) device_->require_fp8(fp8.settings.weight_scaling());

  const bool is_unchosen = is_ours && config.precision.fp32 && !given.settings.contains("--fp32");
  if (source && is_new) warn_of_precision(*source, config.precision.type());
  if (is_unchosen && device_ && device_->has_fast_bf16() && !(source && is_hurt_by_bf16(*source)))
    info("precision: fp32, the default on a CPU; --bf16 would be much faster on this one");
}

void Job::choose_micro_batch() {
  const int64_t before = recipe.micro_batch;
  if (device_ && device_->is_gpu() && leaves_micro_batch_open(*this))
    recipe.micro_batch =
        fitting_micro_batch(*this, plan_input(), world.rank(), device_->free_bytes());
  for (const std::string& each : world.gather(std::to_string(recipe.micro_batch)))
    recipe.micro_batch = std::min<int64_t>(recipe.micro_batch, std::stoll(each));
  if (recipe.micro_batch == before) return;

  config.micro_batch = recipe.micro_batch;
  stored_settings = settings_to_store(settings, config);
  if (resumes()) {
    warn_of(
        "setting-replaced",
        "--micro-batch-size {} does not fit in the GPU's free memory, so the run goes on with {}, "
        "which changes its rounding",
        before, recipe.micro_batch);
  } else {
    info("--micro-batch-size {} suits the GPU's free memory", recipe.micro_batch);
  }
}

}  // namespace megalith
