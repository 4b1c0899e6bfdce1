#include "zero/gradient_reducer.h"

namespace megalith {
namespace {

// The part of the full gradient buffer whose reduced sum this rank keeps.
LocalShard working_part(const Bucket& bucket) {
  const Span span = bucket[Role::kGradient].span();
  return {LocalShard{bucket.gradients}.at(span), span.first};
}

}  // namespace

GradientReducer::GradientReducer(const ParamStore& params, const Mesh& mesh)
    : params_(params),
      mesh_(mesh),
      queue_(params.workspace().queue()),
      windowed_(params.windowed(Role::kGradient)),
      offloaded_(mesh.layout().offload_optimizer),
      stagings_(windowed_ ? ParamStore::kWindows : params.table().units().size()),
      has_sum_(params.table().units().size()) {}

std::span<const Bucket> GradientReducer::trained_buckets(int unit) const {
  const std::span<const Bucket> all = params_.buckets_of(unit);  // The frozen come last.
  return all.first(std::ranges::count_if(all, [](const Bucket& b) { return !b.layout->frozen(); }));
}

void GradientReducer::open(int unit) {
  Staging& staging = staging_of(unit);
  if (trained_buckets(unit).empty() || (staging.open && staging.unit == unit)) return;
  const bool uploads = windowed_ && offloaded_;
  Queue& via = uploads ? params_.workspace().copy_queue(Memory::kDevice) : queue_;
  vacate(staging, via);
  staging = {.unit = unit, .open = true};
  if (!windowed_) return;
  // Starting from the sum so far makes the reduction accumulate too.
  for (const Bucket& bucket : trained_buckets(unit)) {
    via.run(op::Fill{bucket.gradients});
    if (has_sum_[unit])
      via.run(op::Copy{bucket[Role::kGradient].values, working_part(bucket).values});
  }
  has_sum_[unit] = true;
  if (uploads) staging.traffic = copies_of(via);
}

void GradientReducer::prefetch(int unit) {
  if (windowed_ && offloaded_) open(unit);
}

void GradientReducer::begin(int unit) {
  if (const int tied_to = params_.table().units()[unit].tied_to; tied_to >= 0) begin(tied_to);
  open(unit);
  if (Staging& staging = staging_of(unit); staging.open) staging.traffic.join(queue_);
}

void GradientReducer::end(int unit, bool last) {
  // If the unit that this one is tied to runs on this stage, its backward pass is still to come.
  const int tied_to = params_.table().units()[unit].tied_to;
  if (tied_to >= 0 && !params_.table().runs(tied_to)) end(tied_to, last);
  Staging& staging = staging_of(unit);
  if (!staging.open || staging.unit != unit || !(windowed_ || last)) return;
  staging.open = false;
  for (const Bucket& bucket : trained_buckets(unit)) {
    const Collective sum = params_.sharded(Role::kGradient)
                               ? Collective(collective::ReduceScatter{bucket.gradients})
                               : collective::AllReduce{bucket.gradients};
    staging.traffic.add(mesh_.replicas(bucket.layout->of_experts).start(sum, queue_));
  }
  if (!offloaded_) return;
  Queue& via = params_.workspace().copy_queue(Memory::kHost);
  staging.traffic.join(via);
  keep_shards(unit, via);
  staging.traffic = copies_of(via);
}

void GradientReducer::keep_shards(int unit, Queue& queue) const {
  for (const Bucket& bucket : trained_buckets(unit))
    queue.run(op::Copy{working_part(bucket).values, bucket[Role::kGradient].values});
}

void GradientReducer::vacate(Staging& staging, Queue& queue) {
  staging.traffic.join(queue);
  if (staging.unit >= 0 && windowed_ && !offloaded_) keep_shards(staging.unit, queue);
  staging = {};
}

void GradientReducer::finish(Tensor squares) {
  for (Staging& staging : stagings_) vacate(staging, queue_);
  has_sum_.assign(has_sum_.size(), false);
  for (const Bucket& bucket : params_.buckets()) {
    if (bucket.layout->frozen()) continue;
    const LocalShard& kept = bucket[Role::kGradient];
    if (!offloaded_) {
      sum_across_the_model(bucket, kept, squares);
    } else {
      // The host is about to wait for the norm, so these copies have no work to overlap with.
      const LocalShard visiting = working_part(bucket);
      if (windowed_) queue_.run(op::Copy{kept.values, visiting.values});
      if (sum_across_the_model(bucket, visiting, squares))
        queue_.run(op::Copy{visiting.values, kept.values});
    }

    // AdamW zeroes this rank's shard. The rest of the full gradient buffer is zeroed here.
    if (windowed_) continue;
    const Span spared = offloaded_ ? Span() : kept.span();
    for (const Span rest : {Span{0, spared.first}, Span{spared.end, bucket.layout->size}}) {
      if (!rest.empty()) queue_.run(op::Fill{LocalShard{bucket.gradients}.at(rest)});
    }
  }
}

// Each rank that holds a copy of a key or value head has the gradient from its own queries.
void GradientReducer::sum_over_copies(Tensor gradient, Partition shard) const {
  Arena& scratch = params_.workspace().scratch;
  const Arena::Scope scope(scratch);
  const Tensor all = scratch.take(DType::kF32, shard.count * gradient.size());
  queue_.run(op::Fill{all});
  queue_.run(op::Copy{gradient, all.part(shard)});
  mesh_.tensor().run(collective::AllReduce{all}, queue_);
  queue_.run(op::Copy{all.part(shard), gradient});
}

// Runs after the data-parallel reduction. Adds the partial gradients of the other tensor ranks and
// of the other stage that holds a tied weight, and returns whether there were any.
bool GradientReducer::sum_across_the_model(const Bucket& bucket, const LocalShard& gradient,
                                           Tensor squares) const {
  const ParamTable& table = params_.table();
  const MeshCoordinate& place = mesh_.place();
  bool changed = false;
  const auto sum_over = [&](Group& group, Tensor values) {
    group.run(collective::AllReduce{values}, queue_);
    changed |= group.size() > 1;
  };
  const auto is_partial = [](const ParamSpec& spec) {
    return spec.reduction == ReductionGroup::kDataAndTensor;
  };
  for (const Span span : table.spans(*bucket.layout, is_partial)) {
    if (const Span part = span.within(gradient.span()); !part.empty())
      sum_over(mesh_.tensor(), gradient.at(part));
  }
  const std::vector<ParamTable::Copy> copies = table.copies_in(*bucket.layout);
  for (const ParamTable::Copy& copy : copies) {
    const Span part = copy.span.within(gradient.span());
    if (part.empty()) continue;
    sum_over_copies(gradient.at(part), copy.shard);
    changed = true;
  }
  const int unit = bucket.layout->unit;
  if (table.units().back().tied_to == unit) sum_over(mesh_.ends(), gradient.values);

  const bool is_first = table.replica_of(*bucket.layout).index == 0;
  if (!table.runs(unit) || !(is_first || params_.sharded(Role::kGradient))) return changed;
  const auto count = [&](Span span) {
    if (const Span part = span.within(gradient.span()); !part.empty())
      queue_.run(op::Sum{gradient.at(part), squares, /*squares=*/true});
  };
  const auto is_counted = [&](const ParamSpec& spec) {
    return spec.shard_dim != ShardDim::kNone || place.tensor.index == 0;
  };
  for (Span span : table.spans(*bucket.layout, is_counted)) {
    for (const ParamTable::Copy& copy : copies) {
      if (copy.is_first || copy.span.within(span).empty()) continue;
      count({span.first, copy.span.first});
      span.first = copy.span.end;
    }
    count(span);
  }
  return changed;
}

}  // namespace megalith
