// Layouts where mistakes of order show every time: on the strict back end, and with collectives
// that end as late as they may. tests/e2e/train/test_layouts.py has the whole matrix, in real
// processes.
#include <nlohmann/json.hpp>

#include "io/json.h"
#include "io/whole_file.h"
#include "support/late_world.h"
#include "support/models.h"
#include "support/ranks.h"
#include "train/trainer.h"

namespace megalith {
namespace {

constexpr std::string_view kRunToSplit =
    "--mock-data --vocab-size 37 --num-layers 5 --hidden-size 16 --num-attention-heads 4 "
    "--ffn-hidden-size 20 --seq-length 8 --global-batch-size 12 --micro-batch-size 2 "
    "--train-iters 4 --lr 0.01 --init-method-std 0.2 --hidden-dropout 0.1 --attention-dropout 0.2 "
    "--eval-iters 1 --eval-interval 2";
// With heads of four channels, the QK norm magnifies one rounding a thousandfold even on one rank.
constexpr const char* kQwen =
    "--swiglu --normalization RMSNorm --position-embedding-type rope --num-query-groups 2 "
    "--qk-layernorm --kv-channels 8 --untie-embeddings-and-output-weights";

struct Case {
  std::string name;
  int ranks;
  std::string model, layout;

  friend void PrintTo(const Case& c, std::ostream* out) { *out << c.name; }
};

std::vector<Case> cases() {
  const std::string tensor = " --tensor-model-parallel-size 2",
                    pipeline = " --pipeline-model-parallel-size 2",
                    interleaved = pipeline + " --num-layers-per-virtual-pipeline-stage 2",
                    recompute = " --recompute-granularity full";
  // The strict back end pays for every page at every collective, and tensor ranks make many.
  const std::string brief = " --num-layers 2 --global-batch-size 2", qwen = kQwen;
  const std::string experts = " --disable-bias-linear --num-experts 8 --moe-aux-loss-coeff 0.1";
  return {{"data", 2, "", ""},
          {"zero1_offloaded", 3, "", "--zero-stage 1 --offload-optimizer"},
          {"zero2", 2, kQwen, "--zero-stage 2" + recompute},
          {"zero2_offloaded_stages", 4, "", pipeline + " --zero-stage 2 --offload-optimizer"},
          {"zero3", 2, "", "--zero-stage 3"},
          {"offloaded_alone", 1, "", "--zero-stage 3 --offload-optimizer --offload-param"},
          {"tensor_overlapped", 2, brief, tensor + " --tp-comm-overlap"},
          {"sequence", 2, qwen + brief, tensor + " --sequence-parallel"},
          {"sequence_overlapped", 4, brief + " --num-layers 1",
           "--tensor-model-parallel-size 4 --sequence-parallel --tp-comm-overlap"},
          {"three_stages", 3, "", "--pipeline-model-parallel-size 3" + recompute},
          {"interleaved_zero3", 4, "", interleaved + " --zero-stage 3 --offload-param"},
          {"all_three", 8, qwen + brief + " --global-batch-size 8",
           tensor + pipeline + " --sequence-parallel --zero-stage 1"},
          {"context", 2, brief, "--context-parallel-size 2 --zero-stage 2"},
          {"experts_in_turns", 4, experts + brief,
           "--context-parallel-size 2 --micro-batch-size 1 --expert-model-parallel-size 4"},
          {"experts_zero3", 4, experts + brief + " --global-batch-size 8",
           "--expert-model-parallel-size 2 --zero-stage 3"}};
}

class Layouts : public testing::TestWithParam<std::tuple<std::string, Case>> {
 protected:
  // Each step's loss and norm, and the validation losses.
  std::vector<double> numbers(const std::string& name) const {
    std::vector<double> values;
    for (const std::string& line : split(read_bytes(folder_ / (name + ".jsonl")), '\n')) {
      const Json row = line.empty() ? Json::object() : parse_json(line, name);
      for (const char* field : {"loss", "grad_norm", "validation_loss"}) {
        if (row.contains(field)) values.push_back(row[field]);
      }
    }
    return values;
  }

  Settings settings(const std::string& name, const std::string& flags) const {
    Settings given = settings_of(fmt::format("{} {}", kRunToSplit, flags));
    given["--save"] = {folder_ / name};
    given["--metrics-file"] = {folder_ / (name + ".jsonl")};
    return given;
  }

  TempFolder folder_;
};

TEST_P(Layouts, MatchOneRankAndTheirPlan) {
  const auto& [harshness, spread] = GetParam();
  train(Job(settings("one", spread.model)), *make_cpu_backend({}));
  run_ranks(spread.ranks, [&, late = harshness == "late", &spread = spread](World& real) {
    LateWorld late_world(real);
    Job job(settings("many", spread.model + " " + spread.layout), late ? late_world : real);
    job.recipe.layout.expert_bytes = 4000;  // So that four expert ranks' tokens take two turns.
    const Outcome outcome =
        train(job, *(late ? make_cpu_backend({}) : make_test_backend("strict")));
    EXPECT_TRUE(outcome.planned == outcome.used) << "rank " << real.rank();
  });
  const std::vector<double> one = numbers("one"), many = numbers("many");
  ASSERT_EQ(one.size(), 10);
  ASSERT_EQ(many.size(), one.size());
  for (size_t i = 0; i < one.size(); ++i) EXPECT_NEAR(many[i] / one[i], 1, 1e-4) << i;
}

INSTANTIATE_TEST_SUITE_P(
    Harsh, Layouts,
    testing::Combine(testing::Values(std::string("strict"), std::string("late")),
                     testing::ValuesIn(cases())),
    [](const auto& test) { return std::get<1>(test.param).name + "_" + std::get<0>(test.param); });

// Loaded under one layout and written under another, in many files with several writers at once.
TEST(ShardedCheckpoint, HoldsTheBitsThatWereLoaded) {
  for (const std::string variant : {"gpt2", "neox_parallel", "qwen3"}) {
    const Checkpoint golden(golden_folder(variant));
    const ModelSpec& spec = golden.config().spec;
    const int tensor = splits_evenly(spec, 2) ? 2 : splits_evenly(spec, 3) ? 3 : 1;
    const Layout layout{
        .tensor = tensor, .data = 2, .pipeline = 2, .zero_stage = 3, .split_points = {2}};
    const TempFolder folder;
    run_ranks(layout.ranks(), [&](World& world) {
      const auto backend = make_cpu_backend({});
      const Mesh mesh(layout, world, *backend);
      Workspace workspace(*backend, ModelRig::room_for(spec), "");
      const Model model(spec, {.positions = 8, .trainable = true}, workspace, mesh);
      golden.load_weights(model);
      Consensus consensus(world);
      ShardGatherer gatherer(model.params(), mesh);
      write_checkpoint(folder.path(),
                       {model, golden.config(), {}, {}, true, {}, {}, /*file_bytes=*/3000},
                       gatherer, consensus);
    });

    const Checkpoint written(folder.path());
    EXPECT_GT(written.manifest().value_or(Manifest()).files.size(), size_t(layout.ranks()));
    const ModelRig before("cpu", spec, {.positions = 8, .trainable = true}),
        after("cpu", spec, {.positions = 8, .trainable = true});
    golden.load_weights(before.model);
    written.load_training_state(after.model);
    EXPECT_TRUE(before.as_saved({"megalith"}, Role::kWeight) ==
                after.as_saved({"megalith"}, Role::kWeight))
        << variant;
  }
}

}  // namespace
}  // namespace megalith
