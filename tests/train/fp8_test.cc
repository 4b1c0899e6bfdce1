// Whole FP8 runs on the emulated GPU, and on ranks whose mistakes of order show every time.
#include "backend/cuda/gemm.h"
#include "backend/emulation/controls.h"
#include "support/late_world.h"
#include "support/models.h"
#include "support/ranks.h"
#include "train/trainer.h"

namespace megalith {
namespace {

constexpr const char* kSmallFp8 =
    "--mock-data --vocab-size 40 --num-layers 2 --hidden-size 32 --num-attention-heads 2 "
    "--ffn-hidden-size 32 --seq-length 32 --micro-batch-size 1 --train-iters 3 --lr 0.003 "
    "--init-method-std 0.1 --attention-dropout 0 --bf16 --fp8-format hybrid ";
constexpr const char* kBlockwiseFp8 =
    " --fp8-recipe blockwise --hidden-size 128 --ffn-hidden-size 128 --seq-length 128 "
    "--num-layers 1 --train-iters 2 ";

double fp8_loss(Backend& backend, const std::string& flags) {
  return train(Job(settings_of(kSmallFp8 + flags)), backend).loss.value_or(NAN);
}

class Fp8OnEmulatedGpu : public testing::Test {
 protected:
  void TearDown() override { emulation::controls = {}; }

  static void expect_the_cpus_loss(const std::string& flags) {
    EXPECT_NEAR(fp8_loss(*cuda::make_backend({}), flags), fp8_loss(*make_cpu_backend({}), flags),
                2e-2)
        << flags;
  }
};

TEST_F(Fp8OnEmulatedGpu, TrainsWithDelayedScaling) {
  expect_the_cpus_loss("--swiglu --disable-bias-linear --fp8-param-gather");
}

TEST_F(Fp8OnEmulatedGpu, TrainsWithTensorwiseScaling) {
  expect_the_cpus_loss("--fp8-recipe tensorwise");
}

TEST_F(Fp8OnEmulatedGpu, TrainsWithBlockwiseScaling) { expect_the_cpus_loss(kBlockwiseFp8); }

TEST_F(Fp8OnEmulatedGpu, TrainsAdaptersOnFp8Weights) {
  const TempFolder folder;
  fp8_loss(*make_cpu_backend({}), "--save " + folder.path().string());
  expect_the_cpus_loss("--fp8-recipe tensorwise --lora-rank 4 --load " + folder.path().string());
}

TEST_F(Fp8OnEmulatedGpu, AFaultyFp8MatmulIsCaughtBeforeTheFirstStep) {
  emulation::controls.product_error = 1;
  EXPECT_THAT(error_of([] { fp8_loss(*cuda::make_backend({}), ""); }),
              AllOf(HasSubstr("start-up check"), HasSubstr("MatMul")));
}

TEST_F(Fp8OnEmulatedGpu, ACardThatLacksItIsRefusedByName) {
  const auto refusal = [](int sm, const std::string& flags) {
    emulation::controls.sm = sm;
    return error_of([&] {
      DryWorld world({0, 1});
      const Job job(settings_of(kSmallFp8 + flags), world, Job::Purpose::kCheck,
                    cuda::make_backend({}).get());
    });
  };
  EXPECT_THAT(refusal(80, ""), AllOf(HasSubstr("Emulated"), HasSubstr("sm_80) has no FP8")));
  EXPECT_THAT(refusal(89, kBlockwiseFp8), HasSubstr("only on Hopper"));
  EXPECT_THAT(refusal(90, "--fp32"), HasSubstr("add --bf16"));
}

// The emulation is no proof of anything unless it refuses what cuBLASLt does.
TEST_F(Fp8OnEmulatedGpu, ItsCublasLtRefusesWhatTheRealOneDoes) {
  using cuda::GemmLayout;
  using enum DType;
  const cuda::ColumnMajor out{kBF16, 128, 128, 128, false, 256};
  const GemmLayout sound{
      {kE4M3, 128, 128, 128, true, 256}, {kE5M2, 128, 128, 128, false, 256}, out, out};
  const auto library = cuda::open_cublaslt();
  EXPECT_TRUE(library->supports(sound));
  const std::function<void(GemmLayout&)> faults[] = {
      [](GemmLayout& l) { l.a.transposed = false; },
      [](GemmLayout& l) { l.b.transposed = true; },
      [](GemmLayout& l) { l.a.type = kE5M2; },
      [](GemmLayout& l) { l.a.type = kBF16; },
      [](GemmLayout& l) { l.a.leading = 136; },
      [](GemmLayout& l) { l.b.alignment = 8; },
      [](GemmLayout& l) { l.d.rows = 12; },
      [](GemmLayout& l) { l.b.scaling = Scaling::kVector; },
      [](GemmLayout& l) { l.a.scaling = l.b.scaling = Scaling::kBlock; },
      [](GemmLayout& l) { l.epilogue = cuda::Epilogue::kBiasGradient; },
      [](GemmLayout& l) {
        l.a.scaling = l.b.scaling = Scaling::kVector;
        l.fast_accumulation = true;
      }};
  for (int i = 0; const auto& fault : faults) {
    GemmLayout layout = sound;
    fault(layout);
    EXPECT_FALSE(library->supports(layout)) << i;
    ++i;
  }
}

class Fp8Layouts : public testing::TestWithParam<const char*> {};

// The plain back end and its collectives are synchronous, so any other bits are a race.
TEST_P(Fp8Layouts, GiveTheSameBitsHoweverLateTheirWorkEnds) {
  std::vector<double> losses;
  for (const std::string harshness : {"none", "strict", "late"}) {
    run_ranks(2, [&](World& real) {
      LateWorld late(real);
      const Job job(settings_of(fmt::format("{} --global-batch-size 2 {}", kSmallFp8, GetParam())),
                    harshness == "late" ? late : real);
      const Outcome outcome =
          train(job, *make_test_backend(harshness == "strict" ? "strict" : "cpu"));
      EXPECT_TRUE(outcome.planned == outcome.used);
      if (real.rank() == 0) losses.push_back(outcome.loss.value_or(NAN));
    });
  }
  EXPECT_THAT(losses, AllOf(testing::SizeIs(3), testing::Each(losses.at(0))));
}

INSTANTIATE_TEST_SUITE_P(
    Harsh, Fp8Layouts,
    testing::Values(
        "--fp8-param-gather --zero-stage 1 --offload-optimizer",
        "--fp8-param-gather --zero-stage 2",
        "--fp8-param-gather --zero-stage 3 --offload-optimizer --offload-param",
        "--tensor-model-parallel-size 2 --sequence-parallel --tp-comm-overlap --num-layers 1"));

}  // namespace
}  // namespace megalith
