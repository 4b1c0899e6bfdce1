#include "params/store.h"

#include <cstring>

#include "params/four_bit_tensor.h"

namespace megalith {

ParamStore::ParamStore(const ParamTable& table, Workspace& workspace)
    : table_(table), workspace_(workspace) {
  const Windows weights = take_windows(Role::kWeight), gradients = take_windows(Role::kGradient);
  for (const BucketLayout& layout : table.buckets()) {
    if (!table.keeps(layout.unit)) continue;
    // A unit's buckets follow one another in its window.
    int64_t offset = 0, earlier_gradients = 0;
    for (const Bucket& earlier : buckets_of(layout.unit)) {
      offset += earlier.layout->bytes();
      earlier_gradients += earlier.gradients.size();
    }
    const int window = window_of(layout.unit);
    const Tensor bytes = weights[window].slice(offset / 4, layout.bytes() / 4);
    buckets_.push_back(take_bucket(
        layout, bytes ? bytes.as(layout.type, layout.size) : bytes,
        layout.frozen() ? Tensor() : gradients[window].slice(earlier_gradients, layout.size)));
  }
  take_scales();
  take_codebook();
}

// A model has one 4-bit format.
void ParamStore::take_codebook() {
  const auto bucket = std::ranges::find(table_.buckets(), DType::k4Bit, &BucketLayout::type);
  if (bucket == table_.buckets().end()) return;
  const float* values = codebook_of(table_[bucket->params[0]].four_bit).data();
  codebook_ = zeros(DType::kF32, kCodebookSize, /*on_host=*/false, bytes_.weights);
  workspace_.queue().run(
      op::Copy{ConstTensor::on_host(values, DType::kF32, kCodebookSize), codebook_});
}

void ParamStore::take_scales() {
  int64_t size = 0;
  for (const Param param : table_.fp8_params()) {
    const ParamSpec& spec = table_[param];
    const bool is_here = is_fp8(spec.type) && table_.keeps(spec.unit);
    const Shape shape = scales_shape(table_.stored_shape(param), spec.fp8_scaling.value());
    scale_spans_.push_back({size, size + (is_here ? shape.size() : 0)});
    size = round_up(scale_spans_.back().end, kAlignment / size_of(DType::kF32));
  }
  if (size > 0) scales_ = zeros(DType::kF32, size, /*on_host=*/false, bytes_.weights);
}

Tensor ParamStore::zeros(DType type, int64_t size, bool on_host, int64_t& tally) {
  const Tensor tensor = (on_host ? workspace_.host : workspace_.state).take(type, size);
  if (!on_host) {
    tally += tensor.bytes();
    workspace_.queue().run(op::Fill{tensor.as(DType::kF32, tensor.bytes() / 4)});
  } else if (!workspace_.is_dry()) {
    std::memset(tensor.host<char>().data(), 0, tensor.bytes());
  }
  return tensor;
}

// Windows are allocated as fp32, and a bucket of weights views its part in its own type.
ParamStore::Windows ParamStore::take_windows(Role role) {
  Windows windows;
  if (!windowed(role)) return windows;
  std::vector<int64_t> needs(table_.units().size());
  std::array<int64_t, kWindows> sizes{};
  for (const BucketLayout& bucket : table_.buckets()) {
    if (!table_.keeps(bucket.unit) || (bucket.frozen() && role != Role::kWeight)) continue;
    int64_t& size = sizes[window_of(bucket.unit)];
    size = std::max(size,
                    needs[bucket.unit] += role == Role::kWeight ? bucket.bytes() / 4 : bucket.size);
  }
  int64_t working = 0;  // Windows count as working memory, and not as state.
  for (int i = 0; i < kWindows; ++i) {
    if (sizes[i] > 0) windows[i] = zeros(DType::kF32, sizes[i], /*on_host=*/false, working);
  }
  return windows;
}

// `weights` and `gradients` are the bucket's slices of its windows, if it uses windows.
Bucket ParamStore::take_bucket(const BucketLayout& layout, Tensor weights, Tensor gradients) {
  using enum Role;
  const Layout& job = table_.layout();
  Bucket bucket{&layout, weights, gradients};
  const auto span_of = [&](Role role) {
    return layout.part(sharded(role) ? table_.replica_of(layout) : Partition());
  };
  const auto keep = [&](Role role, DType type, bool on_host, int64_t& tally) {
    const Span span = span_of(role);
    return bucket.shards[int(role)] = {zeros(type, span.size(), on_host, tally), span.first};
  };

  const LocalShard weight = keep(kWeight, layout.type, job.offload_weights, bytes_.weights);
  if (!weights) bucket.weights = weight.values;
  if (layout.frozen()) return bucket;

  const Span mine = span_of(kMaster);
  const bool on_host = job.offload_optimizer;
  if (!gradients) bucket.gradients = zeros(DType::kF32, layout.size, false, bytes_.gradients);
  if (gradients || on_host) {
    keep(kGradient, DType::kF32, on_host, bytes_.gradients);
  } else {
    bucket.shards[int(kGradient)] = {LocalShard{bucket.gradients}.at(mine), mine.first};
  }
  for (const StateTensor& state : state_of(layout.optimizer))
    keep(state.role, DType::kF32, on_host, bytes_.optimizer);

  const bool beside_weight = on_host == job.offload_weights;
  if (layout.type == DType::kF32 && beside_weight) {
    bucket.shards[int(kMaster)] = {weight.at(mine), mine.first};
  } else {
    keep(kMaster, DType::kF32, on_host, bytes_.optimizer);
  }
  bucket.updated_weights = layout.type == DType::kF32             ? bucket[kMaster].values
                           : beside_weight || is_fp8(layout.type) ? weight.at(mine)
                           : on_host ? zeros(layout.type, mine.size(), on_host, bytes_.weights)
                                     : LocalShard{weights}.at(mine);
  return bucket;
}

bool ParamStore::sharded(Role role) const {
  return table_.layout().zero_stage >= (role == Role::kWeight ? 3 : 1);
}

bool ParamStore::windowed(Role role) const {
  const Layout& job = table_.layout();
  return role == Role::kWeight
             ? job.zero_stage >= 3 && (job.replicas() > 1 || job.offload_weights)
             : job.zero_stage >= 2 && (job.replicas() > 1 || job.offload_optimizer);
}

// Blocks alternate between two windows. The embedding and the head are far larger and never run one
// after the other, so they share a third. A tied head needs both at once, so it gets a fourth.
int ParamStore::window_of(int unit) const {
  const int head = int(table_.units().size()) - 1;
  if (unit > 0 && unit < head) return unit % 2;
  return table_.units()[unit].tied_to < 0 ? 2 : 3;
}

std::span<const Bucket> ParamStore::buckets_of(int unit) const {
  const auto from = [&](int first) {
    return std::ranges::partition_point(buckets_,
                                        [&](const Bucket& b) { return b.layout->unit < first; });
  };
  return {from(unit), from(unit + 1)};
}

const Bucket* ParamStore::bucket_of(Param param) const {
  if (table_[param].mapped) return nullptr;
  const BucketLayout& layout = table_.buckets()[table_.position(param).bucket];
  for (const Bucket& bucket : buckets_of(layout.unit)) {
    if (bucket.layout == &layout) return &bucket;
  }
  return nullptr;
}

ConstTensor ParamStore::weight(Param param) const {
  if (param && table_[param].mapped) return table_[param].mapped;
  return whole(param, &Bucket::weights);
}

ConstScaled ParamStore::scaled_weight(Param param) const {
  const ConstTensor values = weight(param);
  if (!is_fp8(values.type())) return values;
  const Scaling scaling = table_[param].fp8_scaling.value();
  const Tensor scales = LocalShard{scales_}.at(scales_of(param));
  return {values, scales.as(DType::kF32, scales_shape(values.shape(), scaling)), scaling};
}

Tensor ParamStore::whole(Param param, Tensor Bucket::*buffer) const {
  if (!param || table_[param].mapped) return {};  // A mapped weight has no gradient.
  const Bucket* bucket = bucket_of(param);
  MEGALITH_CHECK(bucket != nullptr);
  const Tensor flat = LocalShard{bucket->*buffer}.at(table_.position(param).span);
  return flat ? flat.as(flat.type(), table_.shape_in_memory(param)) : flat;
}

}  // namespace megalith
