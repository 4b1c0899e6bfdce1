// The invariants of a whole run, with dropout on, on the CPU and on the strict back end.
#include "train/trainer.h"

#include <nlohmann/json.hpp>

#include "eval/loss.h"
#include "infer/generate.h"
#include "io/json.h"
#include "io/whole_file.h"
#include "support/models.h"

namespace megalith {
namespace {

constexpr std::string_view kRun =
    "--mock-data --vocab-size 37 --num-layers 3 --hidden-size 18 --num-attention-heads 3 "
    "--ffn-hidden-size 22 --seq-length 13 --global-batch-size 6 --micro-batch-size 2 "
    "--train-iters 6 --lr 0.01 --lr-warmup-fraction 0.3 --init-method-std 0.2 "
    "--hidden-dropout 0.1 --attention-dropout 0.2";

// Between them, these reach every branch of a block.
constexpr const char* kArchitectures[] = {
    "", "--parallel-residual --position-embedding-type rope --rotary-percent 0.7",
    ("--swiglu --normalization RMSNorm --disable-bias-linear --position-embedding-type rope "
     "--num-query-groups 1 --qk-layernorm --window-size 4,0 "
     "--untie-embeddings-and-output-weights")};

class Training : public testing::TestWithParam<std::string> {
 protected:
  // The run `name` keeps its checkpoints and metrics in a folder of its own.
  Outcome run_exactly(const std::string& name, Settings settings) {
    settings["--save"] = {folder_ / name};
    settings["--metrics-file"] = {folder_ / name / "metrics"};
    return train(Job(settings), *backend_);
  }
  Outcome run(const std::string& name, const std::string& flags) {
    return run_exactly(name, settings_of(fmt::format("{} {}", kRun, flags)));
  }

  // A field of every step's row. A null, as in a skipped step's norm, gives -1.
  std::vector<float> curve(const std::string& name, const std::string& field = "loss") const {
    std::vector<float> values;
    for (const std::string& line : split(read_bytes(folder_ / name / "metrics"), '\n')) {
      if (line.empty()) continue;
      const Json row = parse_json(line, name);
      if (row.contains(field)) values.push_back(row[field].is_null() ? -1 : float(row[field]));
    }
    MEGALITH_CHECK(!values.empty());
    return values;
  }

  // Weights, masters and moments.
  static void expect_same_bits(const Outcome& a, const Outcome& b) {
    for (const std::string stem : {"model", "optimizer"}) {
      const TensorFiles first(TensorFiles::find(a.checkpoint, stem).value_or(stem));
      const TensorFiles second(TensorFiles::find(b.checkpoint, stem).value_or(stem));
      ASSERT_EQ(first.tensors().size(), second.tensors().size());
      for (const auto& [name, tensor] : first.tensors()) {
        EXPECT_TRUE(tensor.bytes == second.tensors().at(name).bytes) << name;
      }
    }
  }

  TempFolder folder_;
  std::unique_ptr<Backend> backend_ = make_test_backend(GetParam());
};

TEST_P(Training, ResumeIsBitExact) {
  // The fp16 run overflows at first, and its scale is between two changes when it stops.
  for (const std::string type :
       {"--fp32", "--bf16", "--fp16 --initial-loss-scale 8388608 --loss-scale-window 2"}) {
    SCOPED_TRACE(type);
    const std::string whole = type.substr(2, 4), parts = whole + "-parts";
    const std::string flags = type + " --train-iters 12";
    const Outcome expected = run(whole, flags);
    ASSERT_EQ(run(parts, flags + " --exit-interval 7").iteration, 7);
    expect_same_bits(run_exactly(parts, {{"--load", {folder_ / parts}}}), expected);
    EXPECT_EQ(curve(parts), curve(whole));
    EXPECT_EQ(curve(parts, "loss_scale"), curve(whole, "loss_scale"));
  }
  EXPECT_EQ(curve("fp16", "grad_norm").front(), -1);
  EXPECT_THAT(curve("fp16", "grad_norm"), testing::Contains(testing::Gt(0)));
}

TEST_P(Training, MicroBatchSizeChangesOnlyRounding) {
  constexpr double kRounding = 1e-5;  // Some tens of fp32 steps, at losses and norms of 2 to 4.
  run("6", "--micro-batch-size 6");
  for (const std::string size : {"1", "3"}) {
    run(size, "--micro-batch-size " + size);
    EXPECT_LE(largest_difference(curve(size), curve("6")), kRounding);
    EXPECT_LE(largest_difference(curve(size, "grad_norm"), curve("6", "grad_norm")), kRounding);
  }
}

TEST_P(Training, EachDropoutActsAndIsDrawnAnewEachStep) {
  const Job job(settings_of(kRun));
  ModelRig rig(GetParam(), job.model.spec, {.positions = 13, .trainable = true});
  ParamInitializer(rig.model.params()).initialise(/*seed=*/1);
  StepRunner runner(rig.model, {.sequence_length = 13});
  runner.load_batch(*job.train, 0, 1);
  const auto loss = [&](const StepDropout& dropout) {
    runner.queue_gradients(dropout);
    return runner.finish().loss;
  };
  for (const DropoutProbabilities rates :
       {DropoutProbabilities{0.5, 0, 0}, {0, 0.5, 0}, {0, 0, 0.5}}) {
    const double first = loss({rates});
    EXPECT_EQ(loss({rates}), first);
    EXPECT_NE(loss({}), first);
    EXPECT_NE(loss({.dropout = rates, .seed = 1}), first);
    EXPECT_NE(loss({.dropout = rates, .step = 1}), first);
  }
}

TEST_P(Training, RecomputationSavesMemoryAndChangesNoBit) {
  for (int i = 0; const std::string model : kArchitectures) {
    SCOPED_TRACE(model);
    const std::string full = model + " --recompute-granularity full";
    const Outcome none = run(std::to_string(++i), model), all = run(std::to_string(++i), full);
    const Outcome some =
        run(std::to_string(++i), full + " --recompute-method block --recompute-num-layers 1");
    expect_same_bits(all, none);
    expect_same_bits(some, none);
    EXPECT_LT(all.used.activations, some.used.activations);
    EXPECT_LT(some.used.activations, none.used.activations);
  }
}

TEST_P(Training, SixteenBitRunsTrackFp32) {
  const std::string flags = "--train-iters 20 --initial-loss-scale 1024 ";
  run("fp32", flags);
  ASSERT_LT(curve("fp32").back(), curve("fp32").front() - 0.3);
  // The bound is one step of the type at the loss's size, which is from 2 to 4.
  for (const auto& [type, step] : {std::pair("bf16", 0x1p-6), std::pair("fp16", 0x1p-9)}) {
    run(type, flags + "--" + type);
    EXPECT_THAT(largest_difference(curve(type), curve("fp32")),
                AllOf(testing::Gt(0), testing::Le(step)))
        << type;
  }
}

TEST_P(Training, Fp16OverflowSkipsTheStepAndHalvesTheScale) {
  const std::string flags =
      "--fp16 --initial-loss-scale 1073741824 --lr-warmup-init 0.001 --train-iters 20 ";
  const Outcome one = run("one", flags + "--exit-interval 1"),
                six = run("six", flags + "--exit-interval 6");
  expect_same_bits(six, one);
  EXPECT_THAT(curve("six", "grad_norm"), testing::Each(-1));
  EXPECT_THAT(curve("six", "learning_rate"), testing::Each(0.001F));
  // The first overflow is spared by the hysteresis.
  EXPECT_THAT(curve("six", "loss_scale"),
              ElementsAre(0x1p30, 0x1p30, 0x1p29, 0x1p28, 0x1p27, 0x1p26));

  // No infinity lingers in the gradients: the run gets going once the scale fits.
  run("long", flags);
  EXPECT_GT(curve("long", "grad_norm").back(), 0);
}

TEST_P(Training, PlannedMemoryIsUsedMemory) {
  for (int i = 0; const std::string model : kArchitectures) {
    for (const char* flags : {" --eval-iters 1", " --bf16 --recompute-granularity full"}) {
      const Outcome outcome = run(std::to_string(++i), model + flags);
      EXPECT_TRUE(outcome.planned == outcome.used) << model << flags;
    }
  }
}

// Each parameter moves along its own gradient, where the loss's slope must be the gradient's norm.
TEST_P(Training, GradientWithDropoutMatchesFiniteDifferences) {
  constexpr float kStep = 0x1p-7;
  for (const char* flags : kArchitectures) {
    const Job job(settings_of(fmt::format("{} --num-layers 2 {}", kRun, flags)));
    ModelRig rig(GetParam(), job.model.spec, {.positions = 13, .trainable = true, .init_std = 0.3});
    const ParamStore& params = rig.model.params();
    ParamInitializer(params).initialise(/*seed=*/1);
    StepRunner runner(rig.model, {.sequence_length = 13, .micro_batch = 1, .global_batch = 2});
    runner.load_batch(*job.train, 0, 2);
    const auto loss = [&] {
      runner.queue_gradients({.dropout = {0.2, 0.3, 0.25}, .seed = 5, .step = 7});
      return runner.finish().loss;
    };
    loss();
    std::vector<std::vector<float>> gradients;
    for (const Param param : params.table().all()) {
      gradients.push_back(rig.read(rig.logical(param, Role::kGradient)));
    }

    for (const Param param : params.table().all()) {
      const std::vector<float>& gradient = gradients[param.index];
      double norm = 0;
      for (const float g : gradient) norm = std::hypot(norm, g);
      const Tensor weight = rig.logical(param, Role::kWeight);
      const std::vector<float> start = rig.read(weight);
      const auto loss_at = [&](float distance) {
        std::vector<float> moved = start;
        for (size_t i = 0; i < moved.size(); ++i) moved[i] += distance * float(gradient[i] / norm);
        rig.write(moved, weight);
        return loss();
      };
      const auto secant = [&](float h) { return (loss_at(h) - loss_at(-h)) / (2 * h); };
      const double slope = (4 * secant(kStep) - secant(2 * kStep)) / 3;  // Cancels the h² error.
      rig.write(start, weight);
      // A few fp32 steps of the loss, over the distance.
      EXPECT_NEAR(slope, norm, 1e-6 / kStep) << params.table()[param].name << flags;
    }
  }
}

TEST_P(Training, EvalAndGenerateServeWhatWasLearnt) {
  // Mock data counts upwards, so a model that has learnt it does too.
  const Outcome outcome = run("run", "--train-iters 150 --micro-batch-size 6 --hidden-dropout 0");
  const std::string load = outcome.checkpoint;
  for (const Precision precision : {Precision{.fp32 = true}, {.bf16 = true}, {.fp16 = true}}) {
    const Evaluation result = evaluate_loss({.load = load,
                                             .data = {.mock = true},
                                             .precision = precision,
                                             .micro_batch = 5,
                                             .iterations = 3},
                                            Checkpoint(load), *backend_);
    EXPECT_EQ(result.tokens, 3 * 5 * 13);
    EXPECT_LT(result.loss, 1);  // Guessing gives 3.6.

    std::vector<int32_t> tokens;
    generate({.load = load,
              .precision = precision,
              .prompt = {.tokens = {3, 4, 5}},
              .max_new_tokens = 5,
              .sampling = {.temperature = 0}},
             *backend_, {.done = [&](const Generation& result) { tokens = result.tokens; }});
    EXPECT_THAT(tokens, ElementsAre(6, 7, 8, 9, 10));
  }
}

INSTANTIATE_TEST_SUITE_P(Backends, Training, test_backends(),
                         [](const auto& test) { return test.param; });

TEST(StrictTraining, TheHostWaitsOnceAStep) {
  for (const char* type : {"--fp32", "--fp16 --initial-loss-scale 256"}) {
    const auto waits = [&](int steps) {
      StrictBackend backend;
      train(Job(settings_of(fmt::format("{} {} --train-iters {}", kRun, type, steps))), backend);
      return backend.host_waits();
    };
    EXPECT_EQ(waits(7) - waits(2), 5) << type;
  }
}

}  // namespace
}  // namespace megalith
