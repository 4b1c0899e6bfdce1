// The building blocks of the CPU kernels: fp32 vectors, read from and written to rows of any type.
// Highway includes this once for each instruction set, hence the guard that toggles.
#if defined(MEGALITH_SIMD_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MEGALITH_SIMD_INL_H
#undef MEGALITH_SIMD_INL_H
#else
#define MEGALITH_SIMD_INL_H
#endif

#include <hwy/cache_control.h>
#include <hwy/highway.h>

#include <cstring>
#include <limits>

#include "backend/cpu/kernels.h"

HWY_BEFORE_NAMESPACE();
namespace megalith::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::ScalableTag<float>;
using Words = hn::RebindToUnsigned<Floats>;
using Vec = hn::Vec<Floats>;
using WordVec = hn::Vec<Words>;
inline constexpr int64_t kLanes = hn::MaxLanes(Floats());
inline constexpr float kInfinity = std::numeric_limits<float>::infinity();
inline constexpr float kLog2E = 1.44269504F;

HWY_INLINE Vec splat(float value) { return hn::Set(Floats(), value); }
HWY_INLINE WordVec splat_word(uint32_t value) { return hn::Set(Words(), value); }
HWY_INLINE Vec load(const float* from) { return hn::LoadU(Floats(), from); }
HWY_INLINE void store(Vec value, float* to) { hn::StoreU(value, Floats(), to); }
HWY_INLINE float sum_of(Vec value) { return hn::GetLane(hn::SumOfLanes(Floats(), value)); }
HWY_INLINE float max_of(Vec value) { return hn::GetLane(hn::MaxOfLanes(Floats(), value)); }

// A vector's worth of a row; fewer at its end.
struct Part {
  int64_t at, count;

  HWY_INLINE Vec else_fill(Vec value, float filler) const {
    if (HWY_LIKELY(count == kLanes)) return value;
    return hn::IfThenElse(hn::FirstN(Floats(), count), value, splat(filler));
  }
};

// for (const Part p : Parts{size}) visits a row.
struct Parts {
  int64_t size, at = 0;

  HWY_INLINE Parts begin() const { return *this; }
  HWY_INLINE int64_t end() const { return size; }
  HWY_INLINE bool operator!=(int64_t end) const { return at < end; }
  HWY_INLINE void operator++() { at += kLanes; }
  HWY_INLINE Part operator*() const { return {at, HWY_MIN(kLanes, size - at)}; }
};

#undef MEGALITH_AVX512
#define MEGALITH_AVX512 (HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3)

// Highway 1.0 rounds halves rightly only where the processor has the instruction.
#undef MEGALITH_NATIVE_F16
#define MEGALITH_NATIVE_F16 (HWY_ARCH_X86 ? HWY_TARGET <= HWY_AVX2 : HWY_TARGET < HWY_EMU128)

HWY_INLINE Vec widen(DType type, const void* from) {
  if (HWY_LIKELY(type == DType::kF32)) return load(static_cast<const float*>(from));
  const auto* bits = static_cast<const uint16_t*>(from);
  const auto halves = hn::LoadU(hn::Rebind<uint16_t, Floats>(), bits);
  if (type == DType::kBF16) {
    return hn::BitCast(Floats(), hn::ShiftLeft<16>(hn::PromoteTo(Words(), halves)));
  }
#if MEGALITH_NATIVE_F16
  return hn::PromoteTo(Floats(), hn::BitCast(hn::Rebind<hwy::float16_t, Floats>(), halves));
#else
  float values[kLanes];
  for (int i = 0; i < kLanes; ++i) values[i] = from_f16(bits[i]);
  return load(values);
#endif
}

HWY_INLINE void narrow(Vec value, DType type, void* to) {
  if (HWY_LIKELY(type == DType::kF32)) return store(value, static_cast<float*>(to));
  const hn::Rebind<uint16_t, Floats> halves;
  auto* bits = static_cast<uint16_t*>(to);
  if (type == DType::kBF16) {  // As to_bf16(); Highway's own demotion truncates.
    const WordVec word = hn::BitCast(Words(), hn::IfThenElse(hn::IsNaN(value), splat(NAN), value));
    const WordVec odd = hn::And(hn::ShiftRight<16>(word), splat_word(1));
    const WordVec rounded = hn::ShiftRight<16>(word + odd + splat_word(0x7FFF));
    hn::StoreU(hn::TruncateTo(halves, rounded), halves, bits);
    return;
  }
#if MEGALITH_NATIVE_F16
  hn::StoreU(hn::BitCast(halves, hn::DemoteTo(hn::Rebind<hwy::float16_t, Floats>(), value)), halves,
             bits);
#else
  float values[kLanes];
  store(value, values);
  for (int i = 0; i < kLanes; ++i) bits[i] = to_f16(values[i]);
#endif
}

// Elements of any floating-point type, seen as fp32. The type is a branch and not a template
// parameter: it always goes the same way, and the kernels wait on memory, not on branches.
class Row {
 public:
  HWY_INLINE explicit Row(ConstTensor tensor, int64_t row = 0)
      : Row(tensor.address() + row * tensor.columns() * size_of(tensor.type()), tensor.type()) {}
  template <bool kWritable>
  HWY_INLINE explicit Row(const SubmatrixView<kWritable>& matrix, int64_t row)
      : Row(matrix.address() + row * matrix.stride() * size_of(matrix.type()), matrix.type()) {}
  HWY_INLINE explicit Row(const float* data)
      : Row(reinterpret_cast<uintptr_t>(data), DType::kF32) {}

  HWY_INLINE Row operator+(int64_t offset) const { return {address_ + (offset << shift_), type_}; }
  HWY_INLINE void* data() const { return reinterpret_cast<void*>(address_); }

  // Lanes past the part's count are 0.
  HWY_INLINE Vec operator[](Part p) const {
    if (HWY_LIKELY(p.count == kLanes)) return widen(type_, (*this + p.at).data());
    alignas(float) char tail[sizeof(Vec)] = {};
    std::memcpy(tail, (*this + p.at).data(), p.count << shift_);
    return widen(type_, tail);
  }

  HWY_INLINE void set(Part p, Vec value) const {
    if (HWY_LIKELY(p.count == kLanes)) return narrow(value, type_, (*this + p.at).data());
    alignas(float) char tail[sizeof(Vec)];
    narrow(value, type_, tail);
    std::memcpy((*this + p.at).data(), tail, p.count << shift_);
  }

  HWY_INLINE void add(Part p, Vec value) const { set(p, (*this)[p] + value); }

 private:
  HWY_INLINE Row(uintptr_t address, DType type)
      : address_(address), type_(type), shift_(type == DType::kF32 ? 2 : 1) {}

  uintptr_t address_;
  DType type_;
  int shift_;
};

#if MEGALITH_AVX512
// A Row that is known to be bf16, on a processor that rounds to bf16 itself. Beside bf16 products,
// Row's branches and its rounding would be most of a pointwise kernel's time.
class Bf16Row {
 public:
  HWY_INLINE explicit Bf16Row(ConstTensor tensor, int64_t row = 0)
      : address_(tensor.address() + row * tensor.columns() * 2) {}

  HWY_INLINE Bf16Row operator+(int64_t offset) const { return Bf16Row(address_ + offset * 2); }

  HWY_INLINE Vec operator[](Part p) const {
    const __m256i halves = _mm256_maskz_loadu_epi16(lanes_of(p), start_of(p));
    return hn::BitCast(Floats(),
                       hn::ShiftLeft<16>(hn::PromoteTo(Words(), hn::Vec256<uint16_t>{halves})));
  }
  HWY_INLINE void set(Part p, Vec value) const {
    __m256i halves;
    asm("vcvtneps2bf16 %1, %0" : "=v"(halves) : "v"(value.raw));
    _mm256_mask_storeu_epi16(start_of(p), lanes_of(p), halves);
  }

 private:
  HWY_INLINE explicit Bf16Row(uintptr_t address) : address_(address) {}
  HWY_INLINE static __mmask16 lanes_of(Part p) { return _bzhi_u32(~0U, p.count); }
  HWY_INLINE void* start_of(Part p) const { return reinterpret_cast<void*>(address_ + p.at * 2); }

  uintptr_t address_;
};
#else
using Bf16Row = Row;
#endif

// Defines kernel() as kernel_on<Bf16Row> or kernel_on<Row>, whichever suits the operation's
// `tensor`.
#define MEGALITH_CHOOSE_ROWS(Operation, kernel, tensor)                        \
  void kernel(const Operation& op, KernelContext& context) {                   \
    const bool native = context.unit_for(op.tensor.type()) != Bf16Unit::kNone; \
    (native ? kernel##_on<Bf16Row> : kernel##_on<Row>)(op, context);           \
  }

template <typename Values>
HWY_INLINE Values head_of(const ConstHeadColumns& heads, int64_t token, int64_t head) {
  return Values(heads.matrix) + heads.offset(token, head);
}

inline void copy_row(Row from, int64_t count, Row to) {
  for (const Part p : Parts{count}) to.set(p, from[p]);
}

template <typename Values>
void add_row(Values from, int64_t count, Row to) {
  for (const Part p : Parts{count}) to.add(p, from[p]);
}

HWY_INLINE float dot(Row a, Row b, int64_t count) {
  Vec sum = splat(0);
  for (const Part p : Parts{count}) sum = hn::MulAdd(a[p], b[p], sum);
  return sum_of(sum);
}

// e^x for x up to 88, within two units in the last place. NaN stays NaN, and -inf gives 0.
HWY_INLINE Vec exponential(Vec x) {
  // x = n·ln 2 + r. Adding 1.5·2^23 rounds to an integer, and leaves n + 127 in the low bits.
  const Vec magic = splat(0x1.8p23F + 127);
  const Vec biased = hn::MulAdd(x, splat(kLog2E), magic);
  const Vec n = biased - magic;
  const Vec r = hn::MulAdd(n, splat(2.12194440e-4F), hn::MulAdd(n, splat(-0.693359375F), x));
  Vec series = splat(1.0F / 720);
#pragma GCC unroll 6
  for (const float term : {1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F}) {
    series = hn::MulAdd(series, r, splat(term));
  }
  const Vec power = hn::BitCast(Floats(), hn::ShiftLeft<23>(hn::BitCast(Words(), biased)));
  return hn::IfThenZeroElse(x < splat(-87), series * power);
}

// cap · tanh(x / cap). Near 0 the quotient would lose its last bits, so a series takes over.
HWY_INLINE Vec soft_capped(Vec x, float cap) {
  const Vec u = x * splat(1 / cap), square = u * u, odds = exponential(hn::Abs(u) * splat(-2));
  Vec series = splat(-1382.0F / 155925);
#pragma GCC unroll 5
  for (const float term : {62.0F / 2835, -17.0F / 315, 2.0F / 15, -1.0F / 3, 1.0F})
    series = hn::MulAdd(series, square, splat(term));
  const Vec quotient = hn::CopySign(splat(cap) * (splat(1) - odds) / (splat(1) + odds), x);
  return hn::IfThenElse(square < splat(0.1F), series * x, quotient);
}
// Its derivative, given its result. -inf gives 0.
HWY_INLINE Vec soft_cap_slope(Vec capped, float cap) {
  const Vec u = capped * splat(1 / cap);
  return hn::Max(hn::NegMulAdd(u, u, splat(1)), splat(0));
}

// 2^x for x up to 127, likewise. With AVX-512 it takes half the instructions.
HWY_INLINE Vec power_of_two(Vec x) {
#if MEGALITH_AVX512
  constexpr int kDownQuietly = _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC;
  const Vec fraction{_mm512_reduce_ps(x.raw, kDownQuietly)};
  Vec series = splat(0.00186713057F);  // Fitted on [0, 1], within 1e-7.
#pragma GCC unroll 5
  for (const float term : {0.00901702925F, 0.0557999139F, 0.24016445F, 0.693151312F, 1.0F})
    series = hn::MulAdd(series, fraction, splat(term));
  return {_mm512_maskz_scalef_ps(0xFFFF, series.raw, x.raw)};
#else
  return exponential(x * splat(0.693147181F));
#endif
}

}  // namespace megalith::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
