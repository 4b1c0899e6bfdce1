#include "train/objective/step_merges.h"

namespace megalith {
namespace {

enum DmcScalar { kFade, kTargetShare, kSequenceWeight, kDmcScalars };

}  // namespace

StepMerges::StepMerges(const Model& model, const DmcRecipe& recipe, int64_t sequence_length,
                       int64_t samples)
    : model_(model),
      queue_(model.workspace().queue()),
      recipe_(recipe),
      sequence_length_(sequence_length) {
  Workspace& workspace = model.workspace();
  const int64_t sequences = samples * model.mesh().layout().data;
  counted_ = workspace.host.take(DType::kF32, samples * sequence_length);
  scalars_ = workspace.state.take(DType::kF32, kDmcScalars);
  counts_ = workspace.state.take(DType::kF32,
                                 {model.spec().layers(), sequences * op::SoftMerge::kTallies});
  host_scalars_ = workspace.host.take_like(scalars_);
  host_counts_ = workspace.host.take_like(counts_);
}

void StepMerges::stage(std::span<const float> weights, std::span<const int32_t> first_key,
                       int64_t all_samples) {
  bool counts = false;
  for (int64_t t = std::ssize(weights); t-- > 0;) {
    counts |= weights[t] != 0;
    counted_.host<float>()[t] = counts ? 1 : 0;
    if (t % sequence_length_ == first_key[t]) counts = false;
  }
  const std::span<float> scalars = host_scalars_.host<float>();
  scalars[kFade] = float(step.fade);
  scalars[kTargetShare] = float(1 - 1 / step.target);
  scalars[kSequenceWeight] = 1 / float(all_samples);
}

void StepMerges::begin() const {
  queue_.run(op::Copy{host_scalars_, scalars_});
  queue_.run(op::Fill{counts_});
}

DmcBatch StepMerges::take(Span tokens, Arena& arena, bool upload) const {
  if (step.stage == 1) {
    DmcBatch batch{.fade = scalars_.slice(kFade, 1)};
    if (!observer) return batch;
    batch.observe = [this, tokens](int64_t layer, ConstTensor qkv) {
      observer(layer, qkv, counted_.slice(tokens.first, tokens.size()).host<float>());
    };
    return batch;
  }
  const Tensor counted = arena.take(DType::kF32, tokens.size());
  if (upload) queue_.run(op::Copy{counted_.slice(tokens.first, tokens.size()), counted});
  return {{},
          recipe_.settings,
          float(recipe_.temperature),
          counted,
          scalars_.slice(kTargetShare, 1),
          scalars_.slice(kSequenceWeight, 1),
          counts_};
}

Update StepMerges::with_decision_rate(Update update) const {
  if (step.stage == 1 || recipe_.rate_multiplier == 1) return update;
  update.decoupled_rate = recipe_.rate_multiplier * update.learning_rate;
  update.decoupled_spans = [this](const BucketLayout& bucket) {
    const ParamTable& table = model_.params().table();
    const Heads heads = heads_on_one_rank(model_.spec().heads(), table.layout().tensor);
    const int64_t width = model_.spec().hidden_size;
    std::vector<Span> rows;
    for (const Param param : bucket.params) {
      if (!table[param].name.ends_with(".attention.qkv.weight")) continue;
      for (int64_t head = heads.query + 1; head <= heads.query + heads.kv; ++head) {
        const int64_t end = table.position(param).span.first + head * heads.size * width;
        rows.push_back({end - width, end});
      }
    }
    return rows;
  };
  return update;
}

void StepMerges::end() const {
  model_.mesh().replicas().run(collective::AllReduce{counts_.as(DType::kF32, counts_.size())},
                               queue_);
  queue_.run(op::Copy{counts_, host_counts_});
}

Metrics StepMerges::metrics(bool of_training) const {
  using Merge = op::SoftMerge;
  const std::span<const float> counts = host_counts_.host<float>(),
                               scalars = host_scalars_.host<float>();
  std::array<double, Merge::kTallies> all{};
  double loss = 0;
  for (int64_t first = 0; first < counts_.columns(); first += Merge::kTallies) {
    std::array<double, Merge::kTallies> own{};
    for (int64_t at = first; at < counts_.size(); at += counts_.columns()) {
      for (int kind = 0; kind < Merge::kTallies; ++kind) own[kind] += counts[at + kind];
    }
    if (own[Merge::kDecisions] == 0) continue;
    loss += scalars[kSequenceWeight] *
            std::max(0.0, scalars[kTargetShare] - own[Merge::kMerged] / own[Merge::kDecisions]);
    std::ranges::transform(all, own, all.begin(), std::plus());
  }
  const auto ratio = [&](int kind) {
    return all[kind] > 0 ? all[Merge::kDecisions] / (all[Merge::kDecisions] - all[kind]) : 1;
  };
  const Metric real{std::string(kCacheCompression), ratio(Merge::kMergedInGeneration),
                    "cache compression", /*is_ratio=*/true};
  if (!of_training) return {real};
  return {real,
          {"dmc_target", step.target, "target"},
          {"dmc_noisy_compression", ratio(Merge::kMerged)},
          {"dmc_loss", loss, "dmc loss"},
          {"dmc_stage", double(step.stage)}};
}

}  // namespace megalith
