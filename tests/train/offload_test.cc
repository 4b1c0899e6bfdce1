// Offload's copies run on queues of their own, and however late or early that is, no bit changes.
#include "backend/emulation/controls.h"
#include "support/models.h"
#include "train/trainer.h"

namespace megalith {
namespace {

// The weights, the masters and the moments after three steps of two micro-batches.
std::map<std::string, FileDigest> trained(Backend& backend, const std::string& flags) {
  const TempFolder folder;
  const Outcome outcome = train(
      Job(settings_of("--mock-data --vocab-size 37 --num-layers 4 --hidden-size 8 --seq-length 4 "
                      "--micro-batch-size 1 --global-batch-size 2 --train-iters 3 --lr 0.01 "
                      "--attention-dropout 0 --save " +
                      folder.path().string() + " " + flags)),
      backend);
  return read_manifest(outcome.checkpoint).value_or(Manifest()).files;
}

TEST(Offload, ChangesNoBitWhetherCopiesAreLateOrEarly) {
  using enum StrictBackend::Copies;
  for (const std::string model : {"--fp32", "--bf16 --untie-embeddings-and-output-weights"}) {
    const auto expected = trained(*make_test_backend("cpu"), model);
    ASSERT_FALSE(expected.empty());
    for (const char* offload : {" --offload-optimizer", " --zero-stage 2 --offload-optimizer",
                                " --zero-stage 3 --offload-param",
                                " --zero-stage 3 --offload-optimizer --offload-param"}) {
      for (const auto copies : {kLazy, kHasty}) {
        StrictBackend strict(copies);
        EXPECT_TRUE(trained(strict, model + offload) == expected)
            << model << offload << (copies == kLazy ? ", late" : ", early");
      }
    }
  }
}

TEST(Offload, CopiesRunBesideTheArithmeticOnAGpu) {
  const auto gpu = cuda::make_backend({});
  const auto overlaps_in = [&](const std::string& flags) {
    const int before = emulation::overlaps();
    const auto files = trained(*gpu, flags);
    return std::pair(emulation::overlaps() - before, files);
  };
  const auto [none, expected] = overlaps_in("--fp32");
  const auto [many, files] = overlaps_in("--fp32 --zero-stage 3 --offload-param");
  EXPECT_TRUE(files == expected);
  // In each of six micro-batches, four blocks' weights come on the way forward.
  EXPECT_GE(many - none, 6 * 4);
}

}  // namespace
}  // namespace megalith
