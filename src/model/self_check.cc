#include "model/self_check.h"

#include "backend/cross_check.h"
#include "base/log.h"
#include "base/progress.h"
#include "params/initializer.h"

namespace megalith {
namespace {

ModelSpec miniature(ModelSpec spec, const std::optional<Fp8Settings>& fp8) {
  spec.vocab = 250;
  if (spec.padding_token) spec.padding_token = 0;
  spec.max_positions = kMiniatureLength;
  // Sizes that are not a multiple of 8 take other kernels, so the miniature keeps the remainder.
  const int64_t multiple = fp8 ? fp8->multiple() : 1;
  spec.hidden_size = round_up(64, multiple) + spec.hidden_size % 8;
  // One layer, with whatever kernels any layer needs.
  LayerSpec layer = spec.blocks.at(0);
  layer.mlp.hidden_size = 128 + layer.mlp.hidden_size % 8;
  const int64_t kv = std::lcm(2, multiple / std::gcd(multiple, spec.heads().size));
  layer.attention.heads = {spec.heads().group() > 1 ? 2 * kv : kv, kv, spec.heads().size};
  layer.attention.rotary = spec.first_rotary();
  layer.attention.window = spec.widest_window() > 0 ? kMiniatureLength / 4 : 0;
  // It comes twice if some layers are in FP8 and some are not.
  spec.blocks.assign(fp8 && fp8->first_bf16_layers + fp8->last_bf16_layers > 0 ? 2 : 1, layer);
  std::erase_if(spec.lora.sites, [](const auto& site) {
    return !site.starts_with("blocks.0.") && !site.starts_with("blocks.1.");
  });
  spec.lora.rank = std::min<int64_t>(spec.lora.rank, 64);
  for (std::vector<int32_t>* ids : {&spec.lora.tokens.embedding, &spec.lora.tokens.head}) {
    if (!ids->empty()) *ids = {1, 2, 5};
  }
  return spec;
}

}  // namespace

void check_device(Backend& backend, const ModelSpec& spec, DType type,
                  const std::function<void(const Model&)>& use, std::optional<Fp8Settings> fp8) {
  if (!backend.is_gpu()) return;
  const ModelSpec small = miniature(spec, fp8);
  if (fp8) {
    fp8->first_bf16_layers = small.layers() - 1;
    fp8->last_bf16_layers = 0;
  }
  const Stopwatch clock;
  cross_check(backend, type, [&](Backend& subject) {
    const int64_t ample = small.layers() * ceil_div(small.heads().kv_width(), 256) * (16 << 20);
    Workspace workspace(subject, {ample, ample, ample, ample}, "stop the other jobs on it");
    // Large weights, so that attention is far from uniform and its faults show.
    const Model model(small,
                      {.type = type,
                       .fp8 = fp8,
                       .positions = kMiniatureLength,
                       .trainable = true,
                       .init_std = 0.12},
                      workspace);
    ParamInitializer(model.params()).initialise(1);
    use(model);
  });
  info("the GPU agrees with the CPU on this run's operations ({:.1f} s)", clock.seconds());
}

}  // namespace megalith
