#include "train/objective/dmc_retrofit.h"

#include "base/log.h"
#include "base/strings.h"
#include "checkpoint/dmc.h"
#include "params/initializer.h"
#include "train/objective/dmc_rotation.h"

namespace megalith {
namespace {

// Clears the rows that make the last channel of each query and key head. Every token then appends.
void clear_logit_rows(const Model& model) {
  const ParamTable& table = model.params().table();
  const Heads heads = model.spec().heads();
  const std::vector<float> zeros(model.spec().hidden_size);
  const auto row_of_zeros = [&](Span, Span columns) {
    return ConstTensor::on_host(zeros.data(), DType::kF32, {1, columns.size()});
  };
  const ParamInitializer writer(model.params());
  for (int64_t layer = 0; layer < model.spec().layers(); ++layer) {
    for (const char* name : {"attention.qkv.weight", "attention.qkv.bias"}) {
      const Param param = table.find(block_prefix(layer) + name);
      for (int64_t head = 1; param && head <= heads.query + heads.kv; ++head)
        writer.fill(param, Role::kMaster, {head * heads.size - 1, head * heads.size}, row_of_zeros);
    }
  }
}

class DmcRetrofit final : public Objective {
 public:
  DmcRetrofit(const Job& job, const Model& model, StepRunner& runner)
      : Objective(job, runner),
        model_(model),
        recipe_(job.recipe.dmc.value()),
        done_(job.earlier_state().value_or(RunState()).iteration) {
    runner.set_dmc_step(recipe_.at(done_));
  }

  bool prepare() override {
    const bool starts = job_.config.dmc.retrofit && job_.source && !job_.earlier_state();
    return !starts || rotate_last_channels(job_, model_, runner_);
  }

  bool load_step(const RunState& state, int64_t samples) override {
    const int stage = recipe_.at(done_).stage;
    if (std::exchange(announced_, stage) != stage) announce(stage);
    return Objective::load_step(state, samples);
  }

  void finish_step(StepRecord& record) override {
    runner_.set_dmc_step(recipe_.at(++done_));
    if (done_ == recipe_.fade_end) {
      runner_.wait_for_transfers();
      clear_logit_rows(model_);
      runner_.queue_first_weights();
    }
    constexpr double kNewest = 0.2;  // A small batch's compression varies.
    const double ratio = compression_in(record.result.metrics);
    // While the target rises, a mean would lag behind it.
    recent_ = done_ > recipe_.ramp_end ? std::lerp(recent_.value_or(ratio), ratio, kNewest) : ratio;
    if (!data(Split::kValid)) report_if_finished(*recent_, "in the last steps");
  }

  std::optional<Evaluation> evaluate(Split split, int64_t first, int64_t count) override {
    std::optional<Evaluation> result = Objective::evaluate(split, first, count);
    if (result && split == Split::kValid)
      report_if_finished(compression_in(result->metrics), "on the validation data");
    return result;
  }

  std::map<std::string, std::string> files() const override { return {dmc_file(recipe_, done_)}; }

 private:
  static double compression_in(const Metrics& metrics) {
    return std::ranges::find(metrics, kCacheCompression, &Metric::name)->value;
  }

  void report_if_finished(double ratio, std::string_view where) const {
    constexpr double kNear = 0.9;
    if (done_ < job_.recipe.iterations || done_ == recipe_.fade_end) return;
    if (ratio >= kNear * recipe_.ratio)
      return info("the cache is compressed {:.2f} times {}", ratio, where);
    warn_of("doubtful-setting",
            "the cache is compressed {:.2f} times {}, short of the target of {}; {}, or start "
            "again with a higher --dmc-lr-multiplier",
            ratio, where, recipe_.ratio,
            done_ > recipe_.ramp_end ? "resume with a higher --train-iters"
                                     : "go on with --dmc-finetune");
  }

  void announce(int stage) const {
    const int64_t ends[] = {recipe_.fade_end, recipe_.ramp_end, job_.recipe.iterations};
    info("DMC's stage {} of 3, until step {}: {}{}", stage, human_count(ends[stage - 1]),
         stage == 1 ? "the last channel of each query and key head fades out"
                    : fmt::format("the target compression {} {}",
                                  stage == 2 ? "rises to" : "stays at", recipe_.ratio),
         stage > 1 && recipe_.rate_multiplier != 1
             ? fmt::format(", and the decisions learn {} times as fast", recipe_.rate_multiplier)
             : "");
  }

  const Model& model_;
  const DmcRecipe& recipe_;
  int64_t done_;  // Steps.
  int announced_ = 0;
  std::optional<double> recent_;  // A running mean of the compression.
};

}  // namespace

std::unique_ptr<Objective> make_dmc_retrofit(const Job& job, const Model& model,
                                             StepRunner& runner) {
  return std::make_unique<DmcRetrofit>(job, model, runner);
}

}  // namespace megalith
