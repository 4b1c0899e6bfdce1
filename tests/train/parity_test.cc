// Every family against what PyTorch and transformers computed for the same weights and tokens.
#include <nlohmann/json.hpp>
#include <numeric>

#include "checkpoint/load.h"
#include "io/json.h"
#include "model/cache/decoder.h"
#include "support/models.h"
#include "train/step_runner.h"

namespace megalith {
namespace {

// Both sides compute in fp32, and sum in different orders. A logit or a gradient is some tens of
// operations deep, and each may add a few roundings of 2^-24 of the tensor's largest value.
constexpr double kRounding = 256 * 0x1p-24;
// The same, for a loss or a norm once Adam has fed those errors back ten times.
constexpr double kStepRounding = 2 * kRounding;

double largest(std::span<const float> values) {
  return largest_difference(values, std::vector<float>(values.size()));
}

class FixedSamples final : public Dataset {
 public:
  explicit FixedSamples(const Json& rows) : rows_(rows.get<decltype(rows_)>()) {}

  int64_t length() const { return std::ssize(rows_[0]) - 1; }
  std::span<const int32_t> tokens(int64_t index) const {
    return std::span(rows_[index]).first(length());
  }

  int64_t size() const override { return std::ssize(rows_); }
  int64_t samples_per_epoch() const override { return size(); }
  void read(int64_t index, const Sample& sample) const override {
    std::ranges::copy(tokens(index), sample.tokens.begin());
    std::ranges::copy(std::span(rows_[index]).last(length()), sample.labels.begin());
    std::iota(sample.positions.begin(), sample.positions.end(), 0);
    std::ranges::fill(sample.first_key, 0);
    std::ranges::fill(sample.weights, 1);
  }

 private:
  std::vector<std::vector<int32_t>> rows_;
};

class Parity : public testing::TestWithParam<std::tuple<std::string, std::string>> {
 protected:
  Parity() { checkpoint_.load_weights(model_); }

  // The worst difference of each kind goes into --gtest_output's report.
  void TearDown() override {
    for (const auto& [kind, difference] : worst_) {
      RecordProperty(kind, fmt::format("{:.2e}", difference));
    }
  }
  double noted(const std::string& kind, double difference) {
    worst_[kind] = std::max(worst_[kind], difference);
    return difference;
  }

  void expect_logits(std::span<const float> ours, int64_t token) {
    const int64_t vocab = model_.spec().vocab;
    const double difference =
        largest_difference(ours.first(vocab), std::span(logits_).subspan(token * vocab, vocab));
    EXPECT_LE(noted("logit", difference / largest_logit_), kRounding) << "token " << token;
  }

  // Relative to each tensor's largest value.
  void expect_tensors(Role role, const std::string& kind, double tolerance) {
    const TensorFiles golden(folder_ / (kind + ".safetensors"));
    const auto ours = rig_.as_saved(checkpoint_.config().in_weights(), role);
    const auto is_trained = [](const auto& entry) {
      return !entry.first.ends_with("layer_scalar") && !entry.first.ends_with("correction_bias");
    };
    ASSERT_EQ(std::ssize(ours), std::ranges::count_if(golden.tensors(), is_trained));
    for (const auto& [name, bytes] : ours) {
      ASSERT_TRUE(golden.tensors().contains(name)) << name;
      const std::vector<float> theirs = floats_of(golden.tensors().at(name).bytes);
      const double difference = largest_difference(floats_of(bytes), theirs) / largest(theirs);
      EXPECT_LE(noted(kind, difference), tolerance) << name;
    }
  }

  // The micro-batch does not divide the batch, so gradients accumulate over unequal passes.
  StepRunner make_runner() const {
    return {model_, {.sequence_length = data_.length(), .micro_batch = 2, .global_batch = batch_}};
  }

  const fs::path folder_ = golden_folder(std::get<0>(GetParam()));
  const Json run_ = read_json(folder_ / "run.json");
  const FixedSamples data_{run_["samples"]};
  const int64_t batch_ = run_["samples_per_step"];
  const std::vector<float> logits_ =
      floats_of(TensorFiles(folder_ / "logits.safetensors").tensors().at("logits").bytes);
  const double largest_logit_ = largest(logits_);

  const Checkpoint checkpoint_{folder_};
  ModelRig rig_{std::get<1>(GetParam()),
                checkpoint_.config().spec,
                {.positions = data_.length(), .trainable = true}};
  const Model& model_ = rig_.model;
  std::map<std::string, double> worst_;
};

TEST_P(Parity, Logits) {
  const int64_t length = data_.length(), count = batch_ * length;
  Arena& slot = rig_.workspace.activations;
  const auto upload = [&](const auto& id_of) {
    const Tensor staged = rig_.workspace.host.take(DType::kI32, count);
    for (int64_t i = 0; i < count; ++i) staged.host<int32_t>()[i] = id_of(i / length, i % length);
    const Tensor ids = slot.take_like(staged);
    rig_.workspace.queue().run(op::Copy{staged, ids});
    return ids;
  };
  const Batch batch{.sequence_length = length,
                    .tokens = upload([&](int64_t row, int64_t i) { return data_.tokens(row)[i]; }),
                    .positions = upload([](int64_t, int64_t i) { return int32_t(i); })};
  const Tensor logits = slot.take(DType::kF32, {count, model_.head().columns()});
  const ConstTensor x = model_.infer(batch, slot);
  model_.call(model_.head_index(), batch, slot,
              [&](const Unit&, const Pass& pass) { model_.head().logits(pass, x, logits); });

  const std::vector<float> ours = rig_.read(logits);
  for (int64_t token = 0; token < count; ++token) {
    expect_logits(std::span(ours).subspan(token * logits.columns()), token);
  }
}

TEST_P(Parity, LogitsThroughTheCache) {
  Decoder decoder(model_, {.positions = data_.length()});
  int64_t fed = 0;
  // A token, a prompt that follows what is cached, and then token by token.
  for (const int64_t count : std::array<int64_t, 6>{1, data_.length() - 5, 1, 1, 1, 1}) {
    ASSERT_TRUE(decoder.cache().reserve(0, count));
    decoder.run(std::array{DecodeInput{0, data_.tokens(0).subspan(fed, count)}});
    expect_logits(rig_.read(decoder.logits(0)), fed + count - 1);
    fed += count;
  }
}

TEST_P(Parity, EveryGradient) {
  StepRunner runner = make_runner();
  runner.load_batch(data_, 0, batch_);
  runner.queue_gradients({});
  runner.finish();
  expect_tensors(Role::kGradient, "gradients", kRounding);
}

TEST_P(Parity, TenAdamWSteps) {
  StepRunner runner = make_runner();
  Update update{.adam = {run_["betas"][0], run_["betas"][1], run_["epsilon"], run_["max_norm"]},
                .learning_rate = run_["learning_rate"],
                .weight_decay = run_["weight_decay"]};
  for (int64_t step = 0; step < 10; ++step, ++update.step) {
    runner.load_batch(data_, step * batch_, batch_);
    runner.queue_gradients({});
    runner.queue_update(update);
    const StepResult ours = runner.finish();
    const double loss = run_["losses"].at(step), norm = run_["grad_norms"].at(step);
    EXPECT_LE(noted("loss", std::abs(ours.loss - loss)), kStepRounding) << "step " << step;
    EXPECT_LE(noted("norm", std::abs(ours.grad_norm / norm - 1)), kStepRounding) << "step " << step;
  }
  expect_tensors(Role::kWeight, "final", kStepRounding);
}

INSTANTIATE_TEST_SUITE_P(
    Goldens, Parity,
    testing::Combine(
        testing::Values("gpt2", "neox_parallel", "neox_sequential", "llama3", "llama_biased",
                        "mistral", "qwen2", "qwen3", "smollm3", "gemma2", "gemma3", "gemma4",
                        "gemma4_small", "phi3", "granite", "olmo2", "olmo3", "ministral3",
                        "qwen3_5", "mixtral", "qwen3_moe", "qwen3_5_moe", "granite_moe",
                        "gemma4_moe", "gpt_oss", "deepseek_v3", "moonlight"),
        testing::Values(std::string("cpu"), std::string("strict"), std::string("emulated_gpu"))),
    [](const auto& test) { return std::get<0>(test.param) + "_" + std::get<1>(test.param); });

}  // namespace
}  // namespace megalith
