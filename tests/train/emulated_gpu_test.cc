// Whole runs on the CUDA back end, with the emulation as its GPU.
#include "backend/emulation/controls.h"
#include "eval/loss.h"
#include "infer/generate.h"
#include "io/whole_file.h"
#include "params/initializer.h"
#include "support/models.h"
#include "train/trainer.h"

namespace megalith {
namespace {

using emulation::controls;
using emulation::take_graphs;
using Graphs = std::set<std::string>;

class EmulatedGpu : public testing::Test {
 protected:
  void SetUp() override { take_graphs(); }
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
  EXPECT_EQ(take_graphs(), Graphs());
}

TEST_F(EmulatedGpu, TrainsWithTheLibrarysEpiloguesAndWithout) {
  const double expected = cpu_loss("--fp16 --loss-scale 256");
  for (const bool offered : {false, true}) {
    controls.cublaslt_has_epilogues = offered;
    EXPECT_NEAR(loss("--fp16 --loss-scale 256"), expected, 2e-3);
    EXPECT_EQ(controls.fused_epilogue_calls > 0, offered);
  }
}

TEST_F(EmulatedGpu, TrainsAndGeneratesThroughFusedAttention) {
  const TempFolder folder;
  const std::string flags = kWindowedQwen + std::string("--bf16");
  EXPECT_NEAR(loss(flags + " --save " + folder.path().string()), cpu_loss(flags), 2e-2);
  EXPECT_EQ(take_graphs(), Graphs({"dense forward", "dense kept scores"}));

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

TEST_F(EmulatedGpu, TrainsAndDecodesAFourBitModelAsTheCpuDoes) {
  const TempFolder base, adapter;
  const std::string shape = "--hidden-size 32 --ffn-hidden-size 96 --num-query-groups 1 ";
  cpu_loss(kWindowedQwen + shape + "--save " + base.path().string());
  const std::string plain = shape + "--lora-rank 4 --load " + base.path().string(),
                    flags = "--load-in-4bit " + plain;
  const double expected = cpu_loss(flags + " --save " + adapter.path().string());
  EXPECT_GT(std::abs(expected - cpu_loss(plain)), 1e-3);
  EXPECT_NEAR(loss(flags), expected, 1e-5);
  EXPECT_NEAR(run(*make_test_backend("strict"), flags + " --zero-stage 3 --offload-param")
                  .loss.value_or(NAN),
              expected, 1e-5);
  EXPECT_NEAR(loss(flags + " --bf16"), expected, 2e-2);

  const auto tokens_from = [&](Backend& backend) {
    std::vector<int32_t> tokens;
    generate({.load = adapter.path(),
              .prompt = {.tokens = {1, 2, 3}},
              .max_new_tokens = 5,
              .sampling = {.temperature = 0}},
             backend, {.done = [&](const Generation& result) { tokens = result.tokens; }});
    return tokens;
  };
  EXPECT_THAT(tokens_from(*cuda::make_backend({})),
              AllOf(testing::SizeIs(5), tokens_from(*make_cpu_backend({}))));
}

TEST_F(EmulatedGpu, TrainsExpertsAsTheCpuDoes) {
  const std::string flags =
      "--swiglu --disable-bias-linear --num-experts 5 --moe-ffn-hidden-size 8 "
      "--moe-shared-expert-intermediate-size 8 --moe-shared-expert-gate --moe-aux-loss-coeff 0.5 "
      "--moe-z-loss-coeff 0.1";
  const double expected = cpu_loss(flags);
  EXPECT_NEAR(loss(flags), expected, 1e-5);
  EXPECT_NEAR(run(*make_test_backend("strict"), flags).loss.value_or(NAN), expected, 1e-5);
  EXPECT_NEAR(loss(flags + " --bf16"), cpu_loss(flags + " --bf16"), 2e-2);
  EXPECT_TRUE(take_graphs().contains("grouped output"));
  const std::string fp8 = flags +
                          " --bf16 --fp8-format hybrid --seq-length 16 --train-iters 2 "
                          "--moe-ffn-hidden-size 16 --moe-shared-expert-intermediate-size 16";
  EXPECT_NEAR(loss(fp8), cpu_loss(fp8), 2e-2);
}

TEST_F(EmulatedGpu, RetrofitsForDmcAsTheCpuDoes) {
  const TempFolder base;
  const std::string shape = "--position-embedding-type rope --num-query-groups 1 ";
  cpu_loss(shape + "--save " + base.path().string());
  const std::string flags = shape +
                            "--dmc-retrofit 4 --dmc-init-val 0.5 --train-iters 4 "
                            "--recompute-granularity full --load " +
                            base.path().string();
  const double expected = cpu_loss(flags);
  EXPECT_NEAR(loss(flags), expected, 1e-5);
  EXPECT_NEAR(run(*make_test_backend("strict"), flags).loss.value_or(NAN), expected, 1e-5);
  EXPECT_NEAR(loss(flags + " --bf16"), cpu_loss(flags + " --bf16"), 2e-2);
}

TEST_F(EmulatedGpu, LearnsFromRewardsAsTheCpuDoes) {
  const TempFolder base, data;
  cpu_loss(
      "--tokenizer-type bytes --vocab-size 257 --position-embedding-type rope "
      "--max-position-embeddings 64 --hidden-dropout 0 --save " +
      base.path().string());
  data.write("rows.jsonl", R"({"prompt": "A prompt that fills one page of the cache"})");
  const auto tune = [&](Backend& backend, const std::string& more) {
    return train(
        Job(settings_of(fmt::format("--load {} --train-data-path {} --objective grpo --reward "
                                    "pattern:[a-z] --num-generations 4 --global-batch-size 4 "
                                    "--max-completion-length 5 --train-iters 2 --lr 0.01 "
                                    "--metrics-file {} --no-save {}",
                                    base.path().string(), (data / "rows.jsonl").string(),
                                    (data / "m").string(), more)),
            alone(), Job::Purpose::kTrain, &backend),
        backend);
  };
  const auto last_norm = [&](Backend& backend, const std::string& more = "--fp32") {
    const Outcome outcome = tune(backend, more);
    EXPECT_LE(outcome.used.total(), outcome.planned.total());
    const std::string rows = read_bytes(data / "m");
    return std::stod(rows.substr(rows.rfind("grad_norm\":") + std::strlen("grad_norm\":")));
  };
  const double expected = last_norm(*make_cpu_backend({}));
  EXPECT_GT(expected, 0.1);
  EXPECT_NEAR(last_norm(*cuda::make_backend({})), expected, 1e-4);
  EXPECT_NEAR(last_norm(*make_test_backend("strict")), expected, 1e-4);
  EXPECT_TRUE(std::isfinite(last_norm(*cuda::make_backend({}), "--bf16")));
}

TEST_F(EmulatedGpu, TrainsTokensRowsAsTheCpuDoes) {
  for (const std::string tying : {"", "--untie-embeddings-and-output-weights "}) {
    const TempFolder folder;
    cpu_loss(tying + "--save " + folder.path().string());
    const std::string plain = "--lora-rank 4 --load " + folder.path().string();
    const std::string flags = "--lora-trainable-tokens 0 1 2 3 4 7 8 9 21 22 23 39 " + plain;
    const double expected = cpu_loss(flags);
    EXPECT_GT(std::abs(expected - cpu_loss(plain)), 1e-4);
    EXPECT_NEAR(loss(flags), expected, 1e-5);
    EXPECT_NEAR(run(*make_test_backend("strict"), flags).loss.value_or(NAN), expected, 1e-5);
    EXPECT_NEAR(loss(flags + " --bf16"), expected, 2e-2);
    EXPECT_NEAR(loss(flags + " --fp16 --loss-scale 256"), expected, 2e-2);
  }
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

// Fine-tuning on examples of 2 to 24 tokens, several to a row.
class PackedOnEmulatedGpu : public EmulatedGpu {
 protected:
  PackedOnEmulatedGpu() {
    std::string rows;
    for (int i = 0; i < 40; ++i) {
      std::vector<std::string> ids(2 + i * 7 % 23);
      for (int j = 0; std::string & id : ids) id = std::to_string((i + j++ * (1 + i % 3)) % 40);
      rows += fmt::format("{{\"input_ids\": [{}]}}\n", join(ids, ", "));
    }
    data_ = folder_.write("examples.jsonl", rows);
  }

  Settings settings(const std::string& flags) const {
    return settings_of(fmt::format(
        "--data-path {} --data-kind examples --split 3,1,0 --vocab-size 40 --num-layers 1 "
        "--hidden-size 16 --num-attention-heads 2 --max-position-embeddings 256 "
        "--micro-batch-size 2 --train-iters 3 --lr 0.01 --init-method-std 0.2 "
        "--attention-dropout 0 --hidden-dropout 0 --bf16 --no-save {}",
        data_.string(), flags));
  }

  struct Run {
    Outcome outcome;
    std::string log;
    Graphs graphs;
  };
  Run on_gpu(const std::string& flags) const {
    const Job job(settings("--device cuda " + flags));
    take_graphs();
    testing::internal::CaptureStderr();
    const Outcome outcome = train(job, *cuda::make_backend(job.config.common.gpu));
    return {outcome, testing::internal::GetCapturedStderr(), take_graphs()};
  }
  Outcome on_cpu(const std::string& flags) const {
    return train(Job(settings("--device cpu " + flags)), *make_cpu_backend({}));
  }

  TempFolder folder_;
  fs::path data_;
};

// The graphs include the start-up check's, so it ran the job's and no others.
TEST_F(PackedOnEmulatedGpu, TrainsAsTheCpuDoesOnEachKindOfCard) {
  const Outcome want = on_cpu("--seq-length 48");
  for (const auto& [sm, graphs] : {std::pair(80, Graphs{"ragged forward", "masked kept scores"}),
                                   std::pair(100, Graphs{"ragged forward", "ragged ordered"})}) {
    controls.sm = sm;
    controls.cudnn_plans = 0;
    const Run got = on_gpu("--seq-length 48");
    EXPECT_NEAR(got.outcome.loss.value(), want.loss.value(), 2e-2);
    EXPECT_NEAR(got.outcome.validation->loss, want.validation->loss, 2e-2);
    EXPECT_EQ(got.graphs, graphs);
    EXPECT_EQ(controls.cudnn_plans, 4);  // Two passes, for the job and for its miniature.
    EXPECT_THAT(got.log, testing::Not(HasSubstr("warning: attention")));
  }
}

TEST_F(PackedOnEmulatedGpu, AStepBuildsNoPlanAndTakesNoMemory) {
  const Job job(settings("--device cuda --seq-length 48 --attention-dropout 0.1"));
  Workspace dry;
  dry_run(job.plan_input(), 0, dry);
  const auto backend = cuda::make_backend({});
  Workspace workspace(*backend, dry, "");
  const Model model(job.model.spec, job.plan_input().model_options(), workspace);
  ParamInitializer(model.params()).initialise(1);
  StepRunner runner(model, job.plan_input().step_shape());
  const int plans = controls.cudnn_plans, allocations = controls.allocations;

  for (int64_t first = 0; first < job.train->samples_per_epoch(); first += 2) {
    runner.load_batch(*job.train, first, 2);
    runner.queue_gradients({job.recipe.dropout});
    EXPECT_GT(runner.finish().loss, 0);
  }
  EXPECT_GT(evaluate(runner, *job.validation, 0, 1)->loss, 0);  // Half a micro-batch.
  EXPECT_EQ(controls.cudnn_plans, plans);
  EXPECT_EQ(controls.allocations, allocations);
}

TEST_F(PackedOnEmulatedGpu, RepeatabilityNeverCostsTheStart) {
  controls.kept_score_bytes = 1 << 17;  // The miniature's would not fit either.
  Run got = on_gpu("--seq-length 48");
  EXPECT_EQ(got.graphs, Graphs({"ragged forward", "ragged any order"}));
  EXPECT_THAT(split(got.log, '\n'),
              testing::Contains(AllOf(HasSubstr("any order, so"), HasSubstr("1.1 GiB"))).Times(1));

  got = on_gpu("--seq-length 48 --deterministic-mode");
  EXPECT_EQ(got.graphs, Graphs{"ragged forward"});
  EXPECT_THAT(got.log, AllOf(HasSubstr("slower kernels"), testing::Not(HasSubstr("any order"))));

  controls.sm = 100;
  EXPECT_THAT(on_gpu("--seq-length 48 --attention-dropout 0.1").log,
              HasSubstr("--attention-dropout 0."));
}

// The miniature's scores would fit where the job's do not.
TEST_F(PackedOnEmulatedGpu, TheCheckRunsTheKernelsThatTheJobWasLeftWith) {
  controls.kept_score_bytes = 1 << 12;
  EXPECT_EQ(on_gpu("--seq-length 200 --train-iters 1").graphs,
            Graphs({"ragged forward", "ragged any order"}));
}

TEST_F(PackedOnEmulatedGpu, ANewRunFillsTilesAndAStoredOneKeepsItsRows) {
  EXPECT_EQ(Job(settings("--device cuda")).recipe.sequence_length, 128);
  const std::string saved = (folder_ / "run").string();
  const Outcome whole = on_cpu("");
  on_cpu("--exit-interval 2 --save " + saved);
  EXPECT_EQ(Job(settings("--device cuda --load " + saved)).recipe.sequence_length, 64);
  EXPECT_NEAR(on_gpu("--load " + saved).outcome.loss.value(), whole.loss.value(), 2e-2);
}

TEST_F(PackedOnEmulatedGpu, EvalAndGenerateGoThroughCudnn) {
  const std::string saved = (folder_ / "run").string();
  on_cpu("--train-iters 40 --save " + saved);
  const auto loss_on = [&](Backend& backend) {
    return evaluate_loss({.load = saved,
                          .data = {.paths = {data_}, .split = "0,1,0", .kind = DataKind::kExamples},
                          .precision = {.bf16 = true}},
                         Checkpoint(saved), backend)
        .loss;
  };
  take_graphs();
  EXPECT_NEAR(loss_on(*cuda::make_backend({})), loss_on(*make_cpu_backend({})), 2e-2);
  EXPECT_EQ(take_graphs(), Graphs{"ragged forward"});

  const auto tokens_from = [&](Backend& backend, int64_t count = 40) {
    std::vector<int32_t> tokens;
    generate({.load = saved,
              .precision = {.fp16 = true},
              .prompt = {.tokens = {1, 2, 3}},
              .max_new_tokens = count,
              .sampling = {.temperature = 0}},
             backend, {.done = [&](const Generation& result) { tokens = result.tokens; }});
    return tokens;
  };
  EXPECT_THAT(tokens_from(*cuda::make_backend({})),
              AllOf(testing::SizeIs(40), tokens_from(*make_cpu_backend({}))));
  EXPECT_EQ(take_graphs(), Graphs{"paged forward"});

  controls.cudnn_reaches_pages = 12;  // The miniature uses 10, and this cache has 16.
  EXPECT_THAT(error_of([&] { tokens_from(*cuda::make_backend({}), 250); }),
              AllOf(HasSubstr("start-up check"), HasSubstr("--attention-backend unfused")));
}

}  // namespace
}  // namespace megalith
