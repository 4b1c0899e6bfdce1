#include "train/objective/grpo.h"

#include <nlohmann/json.hpp>

#include "base/log.h"
#include "base/progress.h"
#include "base/strings.h"
#include "infer/reward.h"
#include "train/metrics/metrics_file.h"
#include "train/objective/rollouts.h"

namespace megalith {
namespace {

// These keep the draws apart from each other's and from dropout's.
constexpr uint32_t kTrainingDraws = 0x6772706F, kHeldOutDraws = 0x6576616C;

// The mean and the standard deviation of the values that are not NaN.
struct Moments {
  explicit Moments(std::span<const float> values) {
    double sum = 0, squares = 0, count = 0;
    for (const float value : values) {
      if (!std::isnan(value)) sum += value, ++count;
    }
    mean = count > 0 ? sum / count : NAN;
    for (const float value : values)
      squares += std::isnan(value) ? 0 : (value - mean) * (value - mean);
    deviation = count > 1 ? std::sqrt(squares / (count - 1)) : 0;
  }
  double mean, deviation;
};

// What all ranks know of a batch's completions: a row for each quantity, and a column for each.
class Scores {
 public:
  enum Row { kLength, kIsTruncated, kReward, kFirstReward };

  Scores(size_t rewards, int64_t completions)
      : completions_(completions), values_((kFirstReward + rewards) * completions) {}
  std::span<float> operator[](size_t row) {
    return std::span(values_).subspan(row * completions_, completions_);
  }
  // Each rank has left zeros in the others' columns.
  void share(World& world) {
    world.host().run(
        collective::AllReduce{Tensor::on_host(values_.data(), DType::kF32, std::ssize(values_))});
  }

 private:
  int64_t completions_;
  std::vector<float> values_;
};

class Grpo final : public Objective {
 public:
  Grpo(const Job& job, const Model& model, StepRunner& runner)
      : Objective(job, runner),
        model_(model),
        world_(job.world),
        specs_(job.config.grpo.reward_specs()) {
    const GrpoFlags& flags = job.config.grpo;
    for (const RewardSpec& spec : specs_)
      rewards_.push_back(open_reward(spec, flags.reward_timeout));
    if (!flags.completions_file.empty() && world_.rank() == 0)
      log_.emplace("--log-completions", flags.completions_file,
                   job.earlier_state().value_or(RunState()));
  }

  bool prepare() override {
    if (!job_.on_gpu()) return true;
    const Arena::Scope scope(model_.workspace().activations), host_scope(model_.workspace().host);
    KvCache(model_, job_.plan_input().cache_options()).check_last_pages(model_);
    return true;
  }

  bool load_step(const RunState& state, int64_t samples) override {
    Scores scores(specs_.size(), samples);
    if (!roll_out(Split::kTrain, state.consumed_samples, {0, samples}, scores)) return false;
    scores.share(world_);
    const std::vector<float> advantages = advantages_of(scores[Scores::kReward]);
    const int64_t first = own_part({0, samples}).first;
    for (size_t i = 0; i < rollouts_.size(); ++i) rollouts_[i].advantage = advantages[first + i];
    if (!job_.config.grpo.completions_file.empty())
      log_completions(state.iteration + 1, scores, first);

    double tokens = 0;
    loss_ = 0;
    for (int64_t i = 0; i < samples; ++i) {
      tokens += scores[Scores::kLength][i];
      loss_ -= double(advantages[i]) * scores[Scores::kLength][i];
    }
    loss_ /= tokens;
    metrics_ = metrics_of(scores);
    metrics_.push_back({"frac_reward_zero_std", share_of_flat_groups_});
    watch_for_flat_rewards(state.iteration + 1);

    RolloutRows rows(rollouts_, job_.recipe.sequence_length, job_.on_gpu());
    auto most = float(std::max<int64_t>(1, rows.size()));
    world_.host().run(
        collective::AllReduce{Tensor::on_host(&most, DType::kF32, 1), /*maximum=*/true});
    rows.pad_to(round_up(int64_t(most), job_.on_gpu() ? job_.recipe.micro_batch : 1));
    runner_.load_batch(rows, 0, rows.size() * world_.size(), state.loss_scale.value, tokens);
    return !runner_.consensus().signal();
  }

  // The loss is reported as TRL defines it, with the ratio of probabilities in place of log p.
  void finish_step(StepRecord& record) override {
    StepResult& result = record.result;
    record.tokens = std::llround(result.tokens);  // Of the completions.
    if (std::isfinite(result.loss)) result.loss = loss_;
    result.accuracy.reset();
    result.metrics = metrics_;
  }

  // Each prompt gets one completion, from the same draws every time. The loss is minus the reward.
  std::optional<Evaluation> evaluate(Split split, int64_t, int64_t count) override {
    const int64_t batch = 8 * job_.plan_input().cache_options().slots * world_.size();
    Scores scores(specs_.size(), count);
    Progress progress("evaluating prompts", count);
    for (int64_t done = 0; done < count; done += batch) {
      if (!roll_out(split, 0, {done, std::min(count, done + batch)}, scores)) return std::nullopt;
      progress.update(std::min(count, done + batch));
    }
    scores.share(world_);
    return Evaluation{.loss = 0 - Moments(scores[Scores::kReward]).mean,
                      .metrics = metrics_of(scores)};
  }

 private:
  Span own_part(Span completions) const { return completions.part(model_.mesh().place().data); }

  // Samples and scores this rank's part of some columns of `scores`, whose first is sample
  // `origin`.
  bool roll_out(Split split, int64_t origin, Span columns, Scores& scores) {
    const auto& prompts = static_cast<const PromptSet&>(*data(split));
    const uint32_t seed =
        job_.recipe.seed ^ (split == Split::kTrain ? kTrainingDraws : kHeldOutDraws);
    const Span own = own_part(columns);
    rollouts_.clear();
    for (int64_t sample = origin + own.first; sample < origin + own.end; ++sample)
      rollouts_.push_back({&prompts.row_of(sample), {.seed = seed, .site = uint32_t(sample)}});
    if (!sample_rollouts(job_, model_, runner_, rollouts_)) return false;
    return score(scores, own.first);
  }

  // A completion that no reward applies to has the reward NaN.
  bool score(Scores& scores, int64_t first) {
    completions_.clear();
    for (const Rollout& rollout : rollouts_) {
      completions_.push_back(completion_of(*job_.tokenizer, *rollout.prompt, rollout.completion(),
                                           rollout.is_truncated));
    }
    for (const std::unique_ptr<Reward>& reward : rewards_) reward->submit(completions_);
    // The ranks keep voting, so that none times out while another's reward is slow.
    Consensus& consensus = runner_.consensus();
    std::vector<std::optional<std::vector<float>>> found(rewards_.size());
    do {
      consensus.attempt([&] {
        for (size_t k = 0; k < found.size(); ++k) found[k] = rewards_[k]->scores();
      });
    } while (consensus.vote(double(std::count(found.begin(), found.end(), std::nullopt))) > 0 &&
             !consensus.signal());
    if (consensus.signal()) return false;

    for (size_t i = 0; i < completions_.size(); ++i) {
      scores[Scores::kLength][first + i] = float(completions_[i].ids.size());
      scores[Scores::kIsTruncated][first + i] = completions_[i].is_truncated ? 1 : 0;
      float& sum = scores[Scores::kReward][first + i] = NAN;
      for (size_t k = 0; k < found.size(); ++k) {
        const float value = scores[Scores::kFirstReward + k][first + i] = found[k].value()[i];
        if (!std::isnan(value)) sum = (std::isnan(sum) ? 0 : sum) + float(specs_[k].weight) * value;
      }
    }
    return true;
  }

  std::vector<float> advantages_of(std::span<const float> rewards) {
    const size_t size = job_.recipe.rollouts->group;
    std::vector<float> advantages;
    share_of_flat_groups_ = 0;
    for (size_t first = 0; first < rewards.size(); first += size) {
      const Moments group(rewards.subspan(first, size));
      if (group.deviation == 0) share_of_flat_groups_ += double(size) / double(rewards.size());
      for (const float reward : rewards.subspan(first, size))
        advantages.push_back(
            std::isnan(reward) ? 0 : float((reward - group.mean) / (group.deviation + 1e-4)));
    }
    flat_steps_ =
        std::ranges::all_of(advantages, [](float a) { return a == 0; }) ? flat_steps_ + 1 : 0;
    return advantages;
  }

  void watch_for_flat_rewards(int64_t iteration) const {
    constexpr int64_t kPatience = 20;
    if (flat_steps_ != std::min(kPatience, job_.recipe.iterations)) return;
    warn_of("nothing-learnt",
            "in the {} up to iteration {}, all the completions of a prompt had the same reward or "
            "none, "
            "and GRPO learns only from their "
            "differences; look at them with --log-completions, and raise --max-completion-length "
            "or choose other prompts or rewards",
            count_of(flat_steps_, "step"), iteration);
  }

  Metrics metrics_of(Scores& scores) const {
    const Moments reward(scores[Scores::kReward]);
    Metrics metrics{
        {"reward", reward.mean, "reward"},
        {"reward_std", reward.deviation},
        {"completions/mean_length", Moments(scores[Scores::kLength]).mean, "completion length"},
        {"completions/clipped_ratio", Moments(scores[Scores::kIsTruncated]).mean}};
    for (size_t k = 0; k < specs_.size(); ++k)
      metrics.push_back({fmt::format("rewards/{}/mean", specs_[k].name),
                         Moments(scores[Scores::kFirstReward + k]).mean});
    return metrics;
  }

  void log_completions(int64_t iteration, Scores& scores, int64_t first) {
    using Row = nlohmann::ordered_json;
    Values lines;
    for (size_t i = 0; i < rollouts_.size(); ++i) {
      const Completion& completion = completions_[i];
      Row row{{"iteration", iteration},
              {"prompt", completion.prompt},
              {"completion", completion.text},
              {"reward", scores[Scores::kReward][first + i]},
              {"advantage", rollouts_[i].advantage},
              {"finish_reason", completion.is_truncated ? "length" : "end"}};
      for (size_t k = 0; k < specs_.size(); ++k)
        row["rewards"][specs_[k].name] = scores[Scores::kFirstReward + k][first + i];
      row["prompt_ids"] = rollouts_[i].prompt->ids;
      row["completion_ids"] = completion.ids;
      lines.push_back(row.dump(-1, ' ', false, Row::error_handler_t::replace));
    }
    const Values of_ranks = world_.gather(join(lines, "\n"));
    if (log_) runner_.consensus().attempt([&] { log_->write(join(of_ranks, "\n")); });
  }

  const Model& model_;
  World& world_;
  std::vector<RewardSpec> specs_;
  std::vector<std::unique_ptr<Reward>> rewards_;
  std::optional<MetricsFile> log_;  // On rank 0.

  // This rank's latest rollouts, and the same as the rewards see them.
  std::vector<Rollout> rollouts_;
  std::vector<Completion> completions_;
  Metrics metrics_;
  double loss_ = 0, share_of_flat_groups_ = 0;
  int64_t flat_steps_ = 0;  // The latest steps in which no completion had an advantage.
};

}  // namespace

std::unique_ptr<Objective> make_grpo(const Job& job, const Model& model, StepRunner& runner) {
  return std::make_unique<Grpo>(job, model, runner);
}

}  // namespace megalith
