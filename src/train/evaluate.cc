#include "train/evaluate.h"

#include "base/progress.h"
#include "data/sources.h"
#include "model/self_check.h"

namespace megalith {

std::optional<Evaluation> evaluate(StepRunner& runner, const Dataset& data, int64_t first,
                                   int64_t count) {
  Progress progress("evaluating samples", count);
  double sum = 0, tokens = 0;
  Evaluation all;
  const std::vector<std::string> names = data.source_names();
  const bool by_source = names.size() > 1;
  std::vector<float> sums(by_source ? 2 * names.size() : 0);  // Each one's loss and tokens.
  for (int64_t done = 0; done < count; done += runner.shape().global_batch) {
    runner.load_batch(data, first + done, std::min(runner.shape().global_batch, count - done));
    runner.queue_loss(by_source);
    const StepResult result = runner.finish();
    if (runner.consensus().signal()) return std::nullopt;
    if (by_source) {
      runner.each_sample_loss([&](int64_t sample, double loss, double counted) {
        const size_t source = data.source_of(first + done + sample);
        sums[2 * source] += float(loss);
        sums[2 * source + 1] += float(counted);
      });
    }
    sum += result.loss * result.tokens;
    tokens += result.tokens;
    const auto add = [&](double& mean, double value) {
      if (result.tokens > 0) mean += (value - mean) * result.tokens / tokens;
    };
    if (done == 0) all = {.accuracy = result.accuracy, .metrics = result.metrics};
    if (all.accuracy) add(*all.accuracy, result.accuracy.value());
    for (size_t i = 0; i < all.metrics.size(); ++i) {
      Metric& mean = all.metrics[i];
      const auto additive = [&](double value) { return mean.is_ratio ? 1 / value : value; };
      mean.value = additive(mean.value);
      add(mean.value, additive(result.metrics[i].value));
      mean.value = additive(mean.value);
    }
    progress.update(std::min(count, done + runner.shape().global_batch));
  }
  if (by_source)
    runner.consensus().world().host().run(
        collective::AllReduce{Tensor::on_host(sums.data(), DType::kF32, std::ssize(sums))});
  for (size_t i = 0; i < sums.size(); i += 2) {
    if (sums[i + 1] > 0)
      all.loss_by_source.push_back({"loss/" + names[i / 2], sums[i] / sums[i + 1], names[i / 2]});
  }
  all.loss = sum / tokens;
  all.tokens = std::llround(tokens);
  return all;
}

namespace {

// Splits every row into documents of uneven lengths, from a single token up.
class SplitRows final : public Dataset {
 public:
  explicit SplitRows(std::unique_ptr<Dataset> rows) : rows_(std::move(rows)) {}

  int64_t size() const override { return rows_->size(); }
  int64_t samples_per_epoch() const override { return rows_->samples_per_epoch(); }
  void read(int64_t index, const Sample& sample) const override {
    rows_->read(index, sample);
    for (int32_t t = 0, start = 0; t < std::ssize(sample.tokens); ++t) {
      if (t > 2 * start + index) start = t;
      sample.first_key[t] = start;
    }
    // Short answers, whose difference leaves DPO's sigmoid far from 0 and 1.
    if (sample.pairs) sample.pairs->push_back({.chosen = 1, .rejected = 3, .end = 5});
  }

 private:
  std::unique_ptr<Dataset> rows_;
};

}  // namespace

StepRunner make_self_check_runner(const Model& model, const StepShape& job) {
  constexpr int64_t kSamples = 2;
  // Rows that do not fill cuDNN's tiles take other kernels, so the miniature's rows fill them only
  // if the job's do.
  const int64_t length = kMiniatureLength / (job.sequence_length % kMiniatureLength == 0 ? 1 : 2);
  const Corpus mock({.mock = true}, {.sequence_length = length, .vocab_size = model.spec().vocab});
  std::unique_ptr<Dataset> rows = mock.shuffled(Split::kTrain, kSamples);
  if (job.packed) rows = std::make_unique<SplitRows>(std::move(rows));
  std::optional<DmcRecipe> dmc = job.dmc;
  if (dmc) dmc->settings.offset = 0;  // So that random weights merge.
  StepRunner runner(model, {.sequence_length = length,
                            .micro_batch = kSamples,
                            .global_batch = kSamples,
                            .dpo_beta = job.dpo_beta,
                            .temperature = job.temperature,
                            .z_loss = job.z_loss,
                            .router_losses = job.router_losses,
                            .dmc = dmc});
  runner.set_dmc_step({.fade = 0.5, .target = 4});
  // The scale keeps fp16 gradients clear of the subnormals.
  runner.load_batch(*rows, 0, kSamples, /*loss_scale=*/256);
  return runner;
}

}  // namespace megalith
