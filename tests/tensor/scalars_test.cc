// The scalar definitions that the conformance suite trusts, against independent ones.
#include <Random123/philox.h>

#include <cmath>

#include "base/philox.h"
#include "support/helpers.h"
#include "support/strict_backend.h"
#include "tensor/arena.h"

namespace megalith {
namespace {

TEST(Philox, IsRandom123s) {
  for (uint32_t i = 0, x = 1; i < 100; ++i, x = x * 2654435761U + 1) {
    const philox4x32_ctr_t want = philox4x32_R(10, {{x, i, ~x, x >> 3}}, {{x ^ i, x * 7}});
    EXPECT_THAT(draw({x ^ i, x * 7, x >> 3}, x, i, ~x), testing::ElementsAreArray(want.v));
  }
}

// Every value survives a round trip, and every midpoint goes to its even neighbour.
void check_rounding(float (*widen)(uint16_t), uint16_t (*narrow)(float), uint16_t infinity) {
  for (uint16_t bits = 0; bits + 1 < infinity; ++bits) {
    const float low = widen(bits), middle = low + (widen(bits + 1) - low) / 2;
    ASSERT_EQ(narrow(-low), bits | 0x8000);
    ASSERT_EQ(narrow(middle), bits + bits % 2);
    ASSERT_EQ(narrow(std::nextafter(middle, 0.0F)), bits);
    ASSERT_EQ(narrow(std::nextafter(middle, INFINITY)), bits + 1);
  }
  EXPECT_EQ(widen(infinity), INFINITY);
  EXPECT_TRUE(std::isnan(widen(narrow(std::bit_cast<float>(0x7F800001)))));
}

TEST(Halves, RoundToNearestEven) {
  check_rounding(from_bf16, to_bf16, 0x7F80);
  check_rounding(from_f16, to_f16, 0x7C00);
  for (int bits = 0; bits < 0x7C00; ++bits) {
    const int exponent = bits >> 10, fraction = bits & 0x3FF;
    ASSERT_EQ(from_f16(bits), std::ldexp(exponent ? 1024 + fraction : 2 * fraction, exponent - 25));
  }
  EXPECT_EQ(to_f16(65520), 0x7C00);
}

TEST(Arena, CountsItsPeakAndAligns) {
  Arena arena = Arena::counting(Memory::kDevice);
  arena.take(DType::kBF16, 3);
  {
    const Arena::Scope scope(arena);
    EXPECT_EQ(arena.take(DType::kF32, {10, 10}).address(), 256U);
  }
  EXPECT_EQ(arena.used(), 256);
  EXPECT_EQ(arena.peak(), 768);
}

TEST(StrictBackendDeathTest, CatchesWhatAGpuWould) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  StrictBackend backend;
  const Buffer buffer = backend.allocate(4, Memory::kDevice);
  const Tensor on_device = buffer.tensor().as(DType::kF32, 1);
  float result = 0;
  const Tensor on_host = Tensor::on_host(&result, DType::kF32, 1);
  const auto queue = backend.make_queue();
  queue->run(op::Fill{on_device, 5});
  queue->run(op::Copy{on_device, on_host});
  EXPECT_EQ(result, 0);
  queue->wait();
  EXPECT_EQ(result, 5);
  EXPECT_THAT(error_of([&] { queue->run(op::Fill{on_host}); }), HasSubstr("internal error"));
  EXPECT_DEATH(*on_device.data<volatile float>() = 1, "");
}

}  // namespace
}  // namespace megalith
