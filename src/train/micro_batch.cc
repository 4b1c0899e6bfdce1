#include "train/micro_batch.h"

#include <numeric>

namespace megalith {
namespace {

constexpr int64_t kAmpleTokens = 32768;  // From here on, even a small model keeps a GPU busy.
constexpr int64_t kPassesPerWait = 20;   // That keeps a pipeline's bubble under 5%.

// In rising order.
std::vector<int64_t> sizes_to_try(const Recipe& recipe, bool may_grow) {
  const BatchRamp& batch = recipe.batch;
  const Layout& layout = recipe.layout;
  const int64_t unit = std::gcd(batch.full, std::gcd(batch.start, batch.increment)) / layout.data;
  const int64_t least_passes = std::max<int64_t>(1, kPassesPerWait * (layout.pipeline - 1));
  const int64_t useful =
      std::min(kAmpleTokens / recipe.sequence_length, batch.full / layout.data / least_passes);
  std::vector<int64_t> sizes;
  for (int64_t size = 1; size <= std::max(recipe.micro_batch, may_grow ? useful : 0); ++size) {
    if (unit % size == 0) sizes.push_back(size);
  }
  return sizes;
}

}  // namespace

int64_t fitting_micro_batch(const Blueprint& blueprint, int rank, int64_t free_bytes,
                            bool may_grow) {
  const int64_t usual = blueprint.recipe.micro_batch;
  const auto fits = [&](int64_t size) {
    Recipe recipe = blueprint.recipe;
    recipe.micro_batch = size;
    Workspace dry(Workspace::Notes::kNone);
    const Rehearsal needs = rehearse(blueprint.with(recipe), rank, dry);
    if (size <= usual) return needs.memory.device() <= free_bytes;
    // A larger one leaves a quarter, for the libraries and NCCL, which come later. Nor may it take
    // the room in which attention repeats.
    return needs.memory.device() + needs.attention.repeatable <= free_bytes / 4 * 3;
  };
  const std::vector<int64_t> sizes = sizes_to_try(blueprint.recipe, may_grow);
  const auto too_large = std::ranges::partition_point(sizes, fits);
  return too_large == sizes.begin() ? usual : *std::prev(too_large);
}

}  // namespace megalith
