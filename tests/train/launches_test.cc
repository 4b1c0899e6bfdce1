// How many kernels a step of a real job launches: its dry run, replayed on the emulated GPU.
#include <gtest/gtest.h>

#include <utility>

#include "backend/cuda/cuda_backend.h"
#include "backend/emulation/controls.h"
#include "train/step_runner.h"

namespace megalith {
namespace {

constexpr int64_t kLength = 2048, kExample = 256;

ModelSpec llama3_8b_with_lora() {
  ModelSpec spec{.vocab = 128256,
                 .hidden_size = 4096,
                 .max_positions = kLength,
                 .tied_head = false,
                 .lora = {.rank = 16, .alpha = 32}};
  spec.set_layers(32,
                  {.norm = {NormKind::kRms},
                   .attention = {.heads = {32, 8, 128}, .rotary = RotarySpec{.channels = 128}},
                   .mlp = {14336, ActivationKind::kSwiglu}},
                  "test");
  for (int64_t layer = 0; layer < spec.layers(); ++layer) {
    for (const char* site : {"attention.query", "attention.key", "attention.value", "attention.out",
                             "mlp.gate", "mlp.value", "mlp.down"}) {
      spec.lora.sites.insert(fmt::format("blocks.{}.{}", layer, site));
    }
  }
  return spec;
}

int launches_of(const std::vector<Op>& step, int cudnn_version) {
  emulation::controls = {.cudnn_version = cudnn_version, .only_counts = true};
  const auto gpu = cuda::make_backend({});
  const auto queue = gpu->make_queue();
  queue->prepare(step, gpu->free_bytes());
  for (const Op& op : step) queue->run(op);
  const int launches = std::exchange(emulation::controls, {}).launches;
  testing::Test::RecordProperty(fmt::format("with_cudnn_{}", cudnn_version), launches);
  return launches;
}

TEST(Launches, OfAStepOfLoraOnPackedLlama8B) {
  Workspace dry;
  const Model model(llama3_8b_with_lora(),
                    {.type = DType::kBF16, .positions = kLength, .trainable = true}, dry);
  ASSERT_EQ(model.params().table().trained_count(), 41'943'040);  // PEFT's count.
  StepRunner runner(model, {.sequence_length = kLength, .packed = true});
  const size_t before = dry.noted().size();
  runner.queue_gradients({});
  runner.queue_update({});
  std::vector<Op> step(dry.noted().begin() + int64_t(before), dry.noted().end());

  // The host reads where the documents begin.
  std::vector<int32_t> first_key(kLength);
  for (int64_t t = 0; t < kLength; ++t) first_key[t] = int32_t(t - t % kExample);
  const ConstTensor on_host = ConstTensor::on_host(first_key.data(), DType::kI32, kLength);
  for (Op& op : step) {
    auto* back = std::get_if<op::AttentionBackward>(&op);
    auto* attention = back ? &back->forward : std::get_if<op::Attention>(&op);
    if (attention) attention->attention_mask.host_first_key = on_host;
  }

  for (const int cudnn_version : {91900, 92800}) {
    const int launches = launches_of(step, cudnn_version);
    EXPECT_GE(launches, std::ssize(step));
    EXPECT_LT(launches, 2300);
  }
}

// One rank of examples/llama2-70b-lora. NCCL's kernels are not counted.
TEST(Launches, OfAStepOfMlperfsLoraInFp8) {
  ModelSpec spec{.vocab = 32000,
                 .hidden_size = 8192,
                 .max_positions = 8192,
                 .tied_head = false,
                 .lora = {.rank = 16, .alpha = 32, .dropout = 0.1}};
  spec.set_layers(80,
                  {.norm = {NormKind::kRms},
                   .attention = {.heads = {64, 8, 128}, .rotary = RotarySpec{.channels = 128}},
                   .mlp = {28672, ActivationKind::kSwiglu}},
                  "test");
  for (int64_t layer = 0; layer < spec.layers(); ++layer) {
    for (const char* site : {"qkv", "out"})
      spec.lora.sites.insert(fmt::format("blocks.{}.attention.{}", layer, site));
  }
  const Mesh mesh({.tensor = 4, .data = 2, .sequence_parallel = true, .overlap = true}, 0);
  Workspace dry;
  const Model model(
      spec, {.type = DType::kBF16, .fp8 = Fp8Settings(), .positions = 8192, .trainable = true}, dry,
      mesh);
  StepRunner runner(model, {.sequence_length = 8192, .global_batch = 8});
  runner.set_dry_run_micro_batches(4);
  runner.queue_update({});
  const size_t before = dry.noted().size();
  runner.queue_gradients({});
  runner.queue_update({});
  const std::vector<Op> step(dry.noted().begin() + int64_t(before), dry.noted().end());

  const int launches = launches_of(step, 92800);
  EXPECT_GE(launches, std::ssize(step));
  EXPECT_LT(launches, 35'000);
  EXPECT_EQ(std::ranges::count_if(
                step, [](const Op& op) { return std::holds_alternative<op::Amax>(op); }),
            0);
}

}  // namespace
}  // namespace megalith
