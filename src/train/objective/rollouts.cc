#include "train/objective/rollouts.h"

#include "base/progress.h"
#include "infer/engine.h"

namespace megalith {

bool sample_rollouts(const Job& job, const Model& model, StepRunner& runner,
                     std::span<Rollout> rollouts) {
  const RolloutRecipe& recipe = job.recipe.rollouts.value();
  Workspace& workspace = model.workspace();
  Consensus& consensus = runner.consensus();
  const auto acquire = [&](int unit) {
    runner.weights().acquire(unit);
    if (unit < model.head_index()) runner.weights().prefetch(unit + 1);
  };
  const Arena::Scope scope(workspace.activations), host_scope(workspace.host);
  Decoder decoder(model, job.plan_input().cache_options(), acquire);
  Engine engine(decoder);

  std::deque<Request> requests;
  bool is_finite = true;
  for (Rollout& rollout : rollouts) {
    Request& request =
        requests.emplace_back(Request{rollout.prompt->ids, recipe.sampling, rollout.key});
    request.step = [&](int32_t drawn, ConstTensor) {
      request.ids.push_back(drawn);
      if (std::ranges::count(job.stop_tokens, drawn) > 0) return false;
      rollout.is_truncated =
          std::ssize(request.ids) == std::ssize(rollout.prompt->ids) + recipe.max_tokens;
      return !rollout.is_truncated;
    };
    request.end = [&](Ending ending, const Compression&) {
      is_finite &= ending == Ending::kDone;
      rollout.ids = std::move(request.ids);
    };
    engine.submit(request);
  }

  // The ranks vote now and then, so that none times out while another samples. Where each pass
  // gathers the weights they vote before each, and a rank that has finished still lends its shards.
  constexpr double kSecondsBetweenVotes = 2;
  const bool gathers = model.params().windowed(Role::kWeight);
  while (consensus.vote(!engine.is_idle()) > 0 && !consensus.signal()) {
    for (int unit = 0; gathers && engine.is_idle() && unit < model.units(); ++unit) acquire(unit);
    for (const Stopwatch clock; !engine.is_idle();) {
      engine.step();
      if (gathers || clock.seconds() > kSecondsBetweenVotes) break;
    }
  }
  consensus.together([&] {
    if (!is_finite) fail_on_logits();
  });
  return !consensus.signal();
}

RolloutRows::RolloutRows(std::span<const Rollout> rollouts, int64_t length, bool on_gpu)
    : on_gpu_(on_gpu) {
  for (const Rollout& rollout : rollouts) {
    if (rollout.advantage != 0) longest_first_.push_back(&rollout);
  }
  if (longest_first_.empty()) return;
  // The last token is only a label.
  const auto inputs = [](const Rollout* rollout) { return int32_t(rollout->ids.size() - 1); };
  std::ranges::stable_sort(longest_first_, std::greater(), inputs);
  std::vector<int32_t> lengths(longest_first_.size());
  std::ranges::transform(longest_first_, lengths.begin(), inputs);
  packing_ = best_fit(lengths, length);
  rows_ = packing_.rows();
}

void RolloutRows::read(int64_t index, const Sample& sample) const {
  const int64_t row = index % rows_;
  int32_t at = 0;
  for (const int32_t member :
       row < packing_.rows() ? packing_.row(row) : std::span<const int32_t>()) {
    const Rollout& rollout = *longest_first_[member];
    for (int32_t i = 0; i + 1 < std::ssize(rollout.ids); ++i, ++at) {
      sample.tokens[at] = rollout.ids[i];
      sample.labels[at] = rollout.ids[i + 1];
      sample.positions[at] = i;
      sample.first_key[at] = at - i;
      sample.weights[at] = i + 1 < std::ssize(rollout.prompt->ids) ? 0 : rollout.advantage;
    }
  }
  pad_row(sample, at, on_gpu_ ? Padding::kOneDocument : Padding::kEachAlone);
}

}  // namespace megalith
