// Whole runs on the CUDA back end, with the emulation as its GPU.
#include "backend/emulation/controls.h"
#include "infer/generate.h"
#include "support/models.h"
#include "train/trainer.h"

namespace megalith {
namespace {

using emulation::controls;

class EmulatedGpu : public testing::Test {
 protected:
  void TearDown() override { controls = {}; }

  static Outcome run(Backend& backend, const std::string& flags) {
    return train(Job(settings_of(
                     "--mock-data --vocab-size 40 --num-layers 2 --hidden-size 16 "
                     "--num-attention-heads 2 --seq-length 8 --micro-batch-size 2 --train-iters 3 "
                     "--lr 0.01 --init-method-std 0.2 --attention-dropout 0 " +
                     flags)),
                 backend);
  }
  static double loss(const std::string& flags, const GpuOptions& options = {}) {
    return run(*cuda::make_backend(options), flags).loss.value_or(NAN);
  }
  static double cpu_loss(const std::string& flags) {
    return run(*make_cpu_backend({}), flags).loss.value_or(NAN);
  }
};

constexpr const char* kWindowedQwen =
    "--swiglu --normalization RMSNorm --position-embedding-type rope --num-query-groups 1 "
    "--qk-layernorm --window-size 3,0 --recompute-granularity full ";

TEST_F(EmulatedGpu, TrainsAsTheCpuDoesInFp32WithEveryDropout) {
  const std::string flags = "--attention-dropout 0.2";
  EXPECT_NEAR(loss(flags), cpu_loss(flags), 1e-5);
  EXPECT_EQ(controls.fused_attention_calls, 0);
}

TEST_F(EmulatedGpu, TrainsAndGeneratesThroughFusedAttention) {
  const TempFolder folder;
  const std::string flags = kWindowedQwen + std::string("--bf16");
  EXPECT_NEAR(loss(flags + " --save " + folder.path().string()), cpu_loss(flags), 2e-2);
  EXPECT_GT(controls.fused_attention_calls, 0);

  const TempFolder unwindowed;  // DMC takes no sliding window.
  cpu_loss("--position-embedding-type rope --save " + unwindowed.path().string());
  for (const DmcFlags& dmc : {DmcFlags{}, DmcFlags{.on = true, .offset = 0}}) {
    const auto tokens_from = [&](Backend& backend) {
      std::vector<int32_t> tokens;
      generate({.load = (dmc.on ? unwindowed : folder).path(),
                .precision = {.fp32 = true},
                .prompt = {.tokens = {1, 2, 3}},
                .max_new_tokens = 5,
                .sampling = {.temperature = 0},
                .dmc = dmc},
               backend, {.done = [&](const Generation& result) { tokens = result.tokens; }});
      return tokens;
    };
    EXPECT_THAT(tokens_from(*cuda::make_backend({})),
                AllOf(testing::SizeIs(5), tokens_from(*make_cpu_backend({}))));
  }
}

TEST_F(EmulatedGpu, TrainsAdaptersAsTheCpuDoes) {
  const TempFolder folder;
  cpu_loss(kWindowedQwen + ("--save " + folder.path().string()));
  const std::string flags =
      "--num-query-groups 1 --lora-rank 4 --lora-dropout 0.2 --load " + folder.path().string();
  EXPECT_NEAR(loss(flags), cpu_loss(flags), 1e-5);
  EXPECT_NEAR(run(*make_test_backend("strict"), flags).loss.value_or(NAN), cpu_loss(flags), 1e-5);
  EXPECT_NEAR(loss(flags + " --bf16"), cpu_loss(flags), 2e-2);
}

TEST_F(EmulatedGpu, AFaultyCardIsCaughtBeforeTheFirstStep) {
  controls.product_error = 0.01F;
  EXPECT_THAT(error_of([] { loss(""); }),
              AllOf(HasSubstr("start-up check"), HasSubstr("MatMul"), HasSubstr("Emulated H100")));
}

TEST_F(EmulatedGpu, AJobThatDoesNotFitIsRefusedWithTheNumbers) {
  controls.free_bytes = 512 << 20;
  EXPECT_THAT(error_of([] { loss("--micro-batch-size 100000"); }),
              AllOf(HasSubstr("this job needs"), HasSubstr("256.0 MiB is free"),
                    HasSubstr("--micro-batch-size")));
}

TEST_F(EmulatedGpu, AnOldDriverIsNamed) {
  controls.driver_version = 12040;
  EXPECT_THAT(error_of([] { cuda::make_backend({}); }), HasSubstr("CUDA 12.4"));
}

// The attention of a bf16 step, forward and backward. Returns how many passes cuDNN did.
int fused_passes(const GpuOptions& options, float dropout = 0) {
  const auto backend = cuda::make_backend(options);
  Workspace workspace(*backend, {.state = 4096}, "");
  const auto zeros = [&](DType type, Shape shape) {
    const Tensor tensor = workspace.state.take(type, shape);
    workspace.queue().run(op::Fill{tensor});
    return tensor;
  };
  using enum DType;
  const op::Attention forward{
      {1, 1, 8}, {4}, {dropout}, zeros(kBF16, {4, 24}), zeros(kBF16, {4, 8}), zeros(kF32, {1, 4})};
  controls.fused_attention_calls = 0;
  workspace.queue().run(forward);
  workspace.queue().run(
      op::AttentionBackward{forward, zeros(kBF16, {4, 8}), zeros(kBF16, {4, 24})});
  return controls.fused_attention_calls;
}

TEST_F(EmulatedGpu, WithoutARepeatablePlanTheUserChooses) {
  controls.cudnn_is_repeatable = false;
  EXPECT_THAT(error_of([] { fused_passes({}); }), AllOf(HasSubstr("--allow-nondeterministic"),
                                                        HasSubstr("--attention-backend unfused")));
  EXPECT_EQ(fused_passes({.allow_nondeterministic = true}), 2);
  EXPECT_EQ(fused_passes({.attention = AttentionChoice::kUnfused}), 0);
}

TEST_F(EmulatedGpu, TheTwoPassesNeverDrawDifferentDropout) {
  EXPECT_EQ(fused_passes({}, 0.1F), 2);
  controls.cudnn_has_backward = false;
  EXPECT_EQ(fused_passes({}), 1);
  EXPECT_EQ(fused_passes({}, 0.1F), 0);
  EXPECT_THAT(error_of([] { fused_passes({.attention = AttentionChoice::kFused}); }),
              HasSubstr("no backward engine"));
}

}  // namespace
}  // namespace megalith
