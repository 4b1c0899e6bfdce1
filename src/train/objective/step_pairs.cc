#include "train/objective/step_pairs.h"

namespace megalith {

StepPairs::StepPairs(Workspace& workspace, float beta, int64_t sequence_length, int64_t micro_batch,
                     int64_t samples)
    : beta_(beta),
      sequence_length_(sequence_length),
      micro_batch_(micro_batch),
      room_(micro_batch * ceil_div(sequence_length, 2)),
      rows_(round_up(samples, micro_batch)),
      ids_(ceil_div(samples, micro_batch)) {
  const int64_t most = std::ssize(ids_) * room_;
  bounds_ = workspace.host.take(DType::kI32, {most, 3});
  reference_ = workspace.host.take(DType::kF32, {most, 2});
  host_share_ = workspace.host.take(DType::kF32, 1);
  host_log_probs_ = workspace.host.take_like(reference_);
  host_totals_ = workspace.host.take(DType::kF32, op::Dpo::kMetrics);
  share_ = workspace.state.take_like(host_share_);
  log_probs_ = workspace.state.take_like(host_log_probs_);
  totals_ = workspace.state.take_like(host_totals_);
}

void StepPairs::clear() {
  for (std::vector<SamplePair>& row : rows_) row.clear();
  for (std::vector<int64_t>& ids : ids_) ids.clear();
}

int64_t StepPairs::count() const {
  int64_t count = 0;
  for (const std::vector<SamplePair>& row : rows_) count += std::ssize(row);
  return count;
}

void StepPairs::stage(int micro_batch, std::span<const int32_t> scored_tokens, double all_pairs) {
  host_share_.host<float>()[0] = all_pairs > 0 ? float(1 / all_pairs) : 0;
  int32_t* bounds = bounds_.slice(first_of(micro_batch), room_).host<int32_t>().data();
  float* reference = reference_.slice(first_of(micro_batch), room_).host<float>().data();
  // A micro-batch of padding has one pair, of no tokens.
  std::fill_n(bounds, 3, 0);
  std::fill_n(reference, 2, 0);
  for (int64_t sample = 0; sample < micro_batch_; ++sample) {
    for (const SamplePair& pair : rows_[micro_batch * micro_batch_ + sample]) {
      for (const int32_t place : {pair.chosen, pair.rejected, pair.end}) {
        const auto token = int32_t(sample * sequence_length_ + place);
        const auto is_before = [&](int32_t scored) { return scored >= 0 && scored < token; };
        *bounds++ = scored_tokens.empty()
                        ? token
                        : int32_t(std::ranges::partition_point(scored_tokens, is_before) -
                                  scored_tokens.begin());
      }
      reference = std::ranges::copy(pair.reference, reference).out;
      ids_[micro_batch].push_back(pair.id);
    }
  }
}

void StepPairs::begin(Queue& queue) const {
  queue.run(op::Copy{host_share_, share_});
  queue.run(op::Fill{totals_});
  queue.run(op::Fill{log_probs_});
}

// It takes room for the most pairs, so that the memory plan holds for any data.
std::function<ConstTensor(const Pass&)> StepPairs::take(int micro_batch, Arena& arena,
                                                        Queue* upload) const {
  // A dry run may have more micro-batches than a step.
  micro_batch = std::min(micro_batch, int(ids_.size()) - 1);
  const int64_t count = std::max<int64_t>(1, std::ssize(ids_[micro_batch]));
  const auto on_device = [&](Tensor staged) {
    const Tensor tensor = arena.take(staged.type(), {room_, staged.columns()}).slice(0, count);
    if (upload) upload->run(op::Copy{staged.slice(first_of(micro_batch), count), tensor});
    return tensor;
  };
  const Tensor bounds = on_device(bounds_), reference = on_device(reference_);
  return [=, this](const Pass& pass) {
    const Batch& batch = pass.batch;
    const Partition context = pass.context();
    const auto take_floats = [&] {
      return pass.scratch.take(DType::kF32, pass.all_tokens())
          .slice(0, context.count * batch.weights.size());
    };
    const auto gathered = [&](ConstTensor own) -> ConstTensor {
      if (context.count == 1) return own;
      const Tensor all = take_floats();
      pass.run(op::Copy{own, all.part(context)});
      pass.mesh.context().run(collective::AllGather{all}, pass.queue);
      return all;
    };
    const Tensor weights = take_floats();
    const Tensor metrics =
        pass.scratch.take(DType::kF32, {pass.all_tokens(), op::Dpo::kMetrics}).slice(0, count);
    pass.run(op::Fill{weights});
    pass.run(op::Dpo{beta_, gathered(batch.losses), gathered(batch.weights), bounds, reference,
                     share_, log_probs_.slice(first_of(micro_batch), count), metrics, weights});
    pass.run(op::ColumnSum{metrics, totals_});
    return weights.part(context);
  };
}

void StepPairs::end(const Mesh& mesh, Queue& queue) const {
  if (!reports(mesh)) queue.run(op::Fill{totals_});
  mesh.all().run(collective::AllReduce{totals_}, queue);
  queue.run(op::Copy{totals_, host_totals_});
  queue.run(op::Copy{log_probs_, host_log_probs_});
}

Metrics StepPairs::metrics() const {
  const std::span<const float> totals = host_totals_.host<float>();
  const double chosen = totals[op::Dpo::kChosenReward], rejected = totals[op::Dpo::kRejectedReward];
  return {{"rewards/chosen", chosen},
          {"rewards/rejected", rejected},
          {"rewards/margins", chosen - rejected, "reward margin"},
          {"rewards/accuracies", totals[op::Dpo::kIsRight], "reward accuracy"}};
}

void StepPairs::copy_log_probs(std::span<float> by_id) const {
  for (int micro_batch = 0; micro_batch < std::ssize(ids_); ++micro_batch) {
    const float* found = host_log_probs_.host<float>().data() + 2 * first_of(micro_batch);
    for (size_t i = 0; i < ids_[micro_batch].size(); ++i)
      std::copy_n(found + 2 * i, 2, &by_id[2 * ids_[micro_batch][i]]);
  }
}

}  // namespace megalith
