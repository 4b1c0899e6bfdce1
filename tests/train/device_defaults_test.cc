// The precision and the micro-batch that a device leads to, and what a resume makes of them.
#include "support/models.h"
#include "train/trainer.h"

namespace megalith {
namespace {

using enum DType;
using testing::Not;

// The CPU, passing for another device.
class Disguised final : public Backend {
 public:
  struct Looks {
    int64_t gpu_bytes = 0;  // 0: a CPU.
    bool fast_bf16 = false;
  };
  explicit Disguised(Looks looks) : looks_(looks) {}

  std::string describe() const override { return "disguised"; }
  bool is_gpu() const override { return looks_.gpu_bytes > 0; }
  int64_t free_bytes() const override { return is_gpu() ? looks_.gpu_bytes : cpu_->free_bytes(); }
  bool has_fast_bf16() const override { return looks_.fast_bf16; }
  Buffer allocate(int64_t bytes, Memory memory) override { return cpu_->allocate(bytes, memory); }
  std::unique_ptr<Queue> make_queue() override { return cpu_->make_queue(); }

 private:
  Looks looks_;
  std::unique_ptr<Backend> cpu_ = make_cpu_backend({});
};

constexpr Disguised::Looks kCpu, kFastCpu{.fast_bf16 = true}, kGpu{int64_t{80} << 30};

class DeviceDefaults : public testing::Test {
 protected:
  static Job job_on(Disguised::Looks looks, const std::string& flags, World& world = alone()) {
    const Disguised device(looks);
    return {settings_of("--mock-data --train-iters 2 " + flags), world, Job::Purpose::kTrain,
            &device};
  }
  static std::string log_of(Disguised::Looks looks, const std::string& flags) {
    testing::internal::CaptureStderr();
    job_on(looks, flags);
    return testing::internal::GetCapturedStderr();
  }
  static Outcome train_on(Disguised::Looks looks, const std::string& flags) {
    Disguised device(looks);
    return train(job_on(looks, flags), device);
  }
  std::string in_folder(const std::string& name) const {
    return fmt::format(" --load {0} --save {0}", (folder_ / name).string());
  }

  const std::string tiny_ = "--vocab-size 8 --num-layers 1 --hidden-size 8 --seq-length 8";
  const std::string gpt2_ =
      "--vocab-size 50257 --num-layers 12 --hidden-size 768 --seq-length 1024";
  TempFolder folder_;
};

TEST_F(DeviceDefaults, ANewRunOnAGpuIsInBf16AndAResumeKeepsWhatItHad) {
  EXPECT_EQ(job_on(kGpu, tiny_).recipe.type, kBF16);
  EXPECT_EQ(job_on(kGpu, tiny_ + " --fp32").recipe.type, kF32);
  EXPECT_EQ(job_on(kFastCpu, tiny_).recipe.type, kF32);

  const std::string brief = tiny_ + " --micro-batch-size 1 --exit-interval 1";
  train_on(kCpu, brief + in_folder("cpu"));
  train_on(kGpu, brief + in_folder("gpu"));
  EXPECT_EQ(job_on(kGpu, in_folder("cpu")).recipe.type, kF32);
  EXPECT_EQ(job_on(kCpu, in_folder("gpu")).recipe.type, kBF16);
  EXPECT_EQ(job_on(kGpu, "--finetune --load " + (folder_ / "cpu").string()).recipe.type, kBF16);

  const std::string released = "--load " + golden_folder("format-1/checkpoint").string();
  EXPECT_EQ(job_on(kGpu, released + " --allow-data-change").recipe.type, kF32);
}

TEST_F(DeviceDefaults, ACpuWithFastBf16SaysSoToANewRunThatChoseNothing) {
  const auto advises = HasSubstr("--bf16 would be much faster");
  EXPECT_THAT(log_of(kFastCpu, tiny_), advises);
  EXPECT_THAT(log_of(kCpu, tiny_), Not(advises));
  for (const char* chosen : {" --fp32", " --bf16", " --fp16"})
    EXPECT_THAT(log_of(kFastCpu, tiny_ + chosen), Not(advises));
  train_on(kCpu, tiny_ + " --micro-batch-size 1 --exit-interval 1" + in_folder("run"));
  EXPECT_THAT(log_of(kFastCpu, in_folder("run")), Not(advises));
}

TEST_F(DeviceDefaults, AGptNeoxModelGetsBf16OnlyIfItWasTrainedInIt) {
  const std::string neox =
      tiny_ + " --parallel-residual --position-embedding-type rope --micro-batch-size 1";
  const auto tuned_from = [&](const std::string& precision) {
    train_on(kCpu, neox + " --" + precision + in_folder(precision));
    return "--finetune --load " + (folder_ / precision).string();
  };
  const std::string fragile = tuned_from("fp32"), hardy = tuned_from("bf16");
  for (const char* adapter : {"", " --lora-rank 2"}) {
    const Job job = job_on(kGpu, fragile + adapter);
    EXPECT_EQ(job.recipe.type, kF16);
    EXPECT_EQ(job.config.initial_loss_scale, 65536);
    EXPECT_EQ(job_on(kGpu, hardy + adapter).recipe.type, kBF16);
  }
  const auto warns = HasSubstr("not trained in bf16");
  EXPECT_THAT(log_of(kCpu, fragile + " --bf16"), warns);
  EXPECT_THAT(log_of(kCpu, hardy + " --bf16"), Not(warns));
  EXPECT_THAT(log_of(kFastCpu, fragile), Not(HasSubstr("--bf16")));
}

TEST_F(DeviceDefaults, TheMicroBatchGrowsWithTheCardAndTheGlobalBatchDoesNot) {
  const std::string flags = gpt2_ + " --global-batch-size 480";
  std::vector<int64_t> sizes;
  for (const int64_t gib : {5, 7, 10, 80}) {
    const Job job = job_on({gib << 30}, flags);
    Workspace dry(Workspace::Notes::kNone);
    EXPECT_LE(dry_run(job.plan_input(), 0, dry).memory.device(), gib << 30);
    EXPECT_EQ(job.recipe.batch.full, 480);
    EXPECT_EQ(480 % sizes.emplace_back(job.recipe.micro_batch), 0);
    EXPECT_EQ(job.stored_settings.at("--micro-batch-size"), Values{std::to_string(sizes.back())});
  }
  EXPECT_TRUE(std::ranges::is_sorted(sizes, std::less_equal()));
  EXPECT_EQ(sizes.back(), 32);

  EXPECT_EQ(job_on(kCpu, flags).recipe.micro_batch, 2);
  EXPECT_EQ(job_on(kGpu, flags + " --micro-batch-size 3").recipe.micro_batch, 3);
  EXPECT_EQ(job_on(kGpu, flags + " --distributed-backend gloo").recipe.micro_batch, 2);
  EXPECT_EQ(job_on(kGpu, gpt2_).recipe.batch.full, 2);

  DryWorld stages({0, 4});
  const Job piped = job_on(kGpu, flags + " --pipeline-model-parallel-size 4", stages);
  EXPECT_EQ(piped.recipe.micro_batch, 8);  // 3 idle passes in 63.
}

TEST_F(DeviceDefaults, AResumeKeepsItsMicroBatchAndItsBitsUnlessThatDoesNotFit) {
  const std::string flags = tiny_ + " --seq-length 64 --global-batch-size 96";
  const auto files_of = [](const Outcome& outcome) {
    return read_manifest(outcome.checkpoint).value_or(Manifest()).files;
  };
  const Outcome alone = train_on(kGpu, flags + in_folder("alone"));
  train_on(kGpu, flags + " --exit-interval 1" + in_folder("run"));

  // Too little for a new run to choose 96, but enough for its tensors; and then not even that.
  const int64_t needed = alone.planned.device();
  EXPECT_LT(job_on({needed}, flags + in_folder("new")).recipe.micro_batch, 96);
  EXPECT_EQ(job_on({needed}, in_folder("run")).recipe.micro_batch, 96);
  EXPECT_THAT(log_of({needed - 1}, in_folder("run")),
              HasSubstr("--micro-batch-size 96 does not fit"));
  EXPECT_TRUE(files_of(train_on(kGpu, in_folder("run"))) == files_of(alone));
}

}  // namespace
}  // namespace megalith
