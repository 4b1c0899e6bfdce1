// Philox4x32-10, the counter-based generator behind initial weights, dropout and sampling. A random
// number depends only on its key and its position, so no layout, device or resume can change it.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <utility>

namespace megalith {

struct RandomKey {
  uint32_t seed = 0;
  uint32_t step = 0;
  uint32_t site = 0;  // Which parameter, or which dropout in the model.
};

namespace philox {
inline constexpr int kRounds = 10;
inline constexpr uint32_t kMultiplier0 = 0xD2511F53, kMultiplier1 = 0xCD9E8D57;
inline constexpr uint32_t kKeyStep0 = 0x9E3779B9, kKeyStep1 = 0xBB67AE85;
}  // namespace philox

// Returns four random words for the position (block, row, head) of a site.
constexpr std::array<uint32_t, 4> draw(RandomKey key, uint32_t block, uint32_t row, uint32_t head) {
  std::array<uint32_t, 4> x{block, row, head, key.site};
  for (uint32_t round = 0; round < philox::kRounds; ++round) {
    const uint64_t p0 = uint64_t{philox::kMultiplier0} * x[0];
    const uint64_t p1 = uint64_t{philox::kMultiplier1} * x[2];
    x = {uint32_t(p1 >> 32) ^ x[1] ^ (key.seed + round * philox::kKeyStep0), uint32_t(p1),
         uint32_t(p0 >> 32) ^ x[3] ^ (key.step + round * philox::kKeyStep1), uint32_t(p0)};
  }
  return x;
}

// Strictly between 0 and 1, and exact in fp32.
constexpr float uniform(uint32_t word) { return (float(word >> 9) + 0.5F) * 0x1p-23F; }

// Fisher-Yates. Each `group` of a key gives another order.
inline void shuffle(std::span<int32_t> values, RandomKey key, uint32_t group) {
  for (size_t i = values.size(); i-- > 1;) {
    const auto words = draw(key, uint32_t(i), group, 0);
    std::swap(values[i], values[(uint64_t{words[0]} << 32 | words[1]) % (i + 1)]);
  }
}

}  // namespace megalith
