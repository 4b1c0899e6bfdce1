// FP8 on a processor that has none: casts to and from it, and matmuls that widen their operands.
// Every FP8 value is a bf16 value too, so such a matmul has the products that a GPU's has.
#include "backend/cpu/kernels.h"

#define HWY_TARGET_INCLUDE "backend/cpu/fp8.cc"
#include <hwy/foreach_target.h>

#include "backend/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace megalith::cpu::HWY_NAMESPACE {
namespace {

using Ints = hn::RebindToSigned<Floats>;
using Codes = hn::Rebind<uint8_t, Floats>;

// Conversions between fp32 and one of the two FP8 types.
class Fp8Format {
 public:
  explicit Fp8Format(DType type)
      : largest_(largest_of(type)),
        dropped_bits_(type == DType::kE4M3 ? 20 : 21),
        rebias_((type == DType::kE4M3 ? 120U : 112U) << 23),
        least_normal_(type == DType::kE4M3 ? 0x1p-6F : 0x1p-14F),
        least_(type == DType::kE4M3 ? 0x1p-9F : 0x1p-16F) {}

  HWY_INLINE void encode(Vec x, Vec multiplier, uint8_t* to) const {
    const Vec value = x * multiplier, size = hn::Min(hn::Abs(value), splat(largest_));
    const WordVec bits = hn::BitCast(Words(), size) - splat_word(rebias_);
    const WordVec odd = hn::And(hn::ShiftRightSame(bits, dropped_bits_), splat_word(1));
    const WordVec below_half = splat_word((1U << (dropped_bits_ - 1)) - 1);
    const WordVec normal = hn::ShiftRightSame(bits + below_half + odd, dropped_bits_);
    // A float next to `anchor` moves in steps of the least FP8 value, so the sum rounds for us.
    const Vec anchor = splat(least_ * 0x1p23F);
    const WordVec small = hn::BitCast(Words(), size + anchor) - hn::BitCast(Words(), anchor);
    WordVec code = hn::IfThenElse(words_where(size < splat(least_normal_)), small, normal);
    code = hn::Or(code, hn::ShiftLeft<7>(hn::ShiftRight<31>(hn::BitCast(Words(), value))));
    code = hn::IfThenElse(words_where(hn::IsFinite(x)), code, splat_word(kNan));
    hn::StoreU(hn::TruncateTo(Codes(), code), Codes(), to);
  }

  HWY_INLINE Vec decode(const uint8_t* from) const {
    const WordVec code = hn::PromoteTo(Words(), hn::LoadU(Codes(), from));
    const WordVec digits = hn::And(code, splat_word(0x7F));
    const Vec normal =
        hn::BitCast(Floats(), hn::ShiftLeftSame(digits, dropped_bits_) + splat_word(rebias_));
    const Vec small = hn::ConvertTo(Floats(), hn::BitCast(Ints(), digits)) * splat(least_);
    Vec size = hn::IfThenElse(normal < splat(least_normal_), small, normal);
    size = hn::IfThenElse(size > splat(largest_), splat(NAN), size);
    return hn::CopySignToAbs(size, hn::BitCast(Floats(), hn::ShiftLeft<24>(code)));
  }

 private:
  static constexpr uint32_t kNan = 0x7F;  // In both types.
  HWY_INLINE static hn::Mask<Words> words_where(hn::Mask<Floats> mask) {
    return hn::RebindMask(Words(), mask);
  }

  float largest_;
  int dropped_bits_;
  uint32_t rebias_;
  float least_normal_, least_;
};

// Up to 128 x 128 elements of a matrix. Its sizes are multiples of 16, so its vectors are whole.
struct Block {
  int64_t row, column, rows, columns;
};
using BlockCodes = uint8_t[kScaleBlock][kScaleBlock];

int64_t blocks_in(ConstTensor x) {
  return ceil_div(x.rows(), kScaleBlock) * ceil_div(x.columns(), kScaleBlock);
}

Block block_of(ConstTensor x, int64_t index) {
  const int64_t across = ceil_div(x.columns(), kScaleBlock);
  const int64_t row = index / across * kScaleBlock, column = index % across * kScaleBlock;
  return {row, column, std::min(kScaleBlock, x.rows() - row),
          std::min(kScaleBlock, x.columns() - column)};
}

// The largest magnitudes in a block: of all of it, and of each of its rows and columns.
struct Magnitudes {
  Magnitudes(ConstTensor x, Block block, bool by_rows) {
    for (int64_t i = 0; i < block.rows; ++i) {
      const Row values = Row(x, block.row + i) + block.column;
      Vec largest = splat(0);
      for (const Part p : Parts{block.columns}) {
        const Vec value = values[p], size = hn::IfThenZeroElse(hn::IsNaN(value), hn::Abs(value));
        largest = hn::Max(largest, size);
        store(hn::Max(load(of_column + p.at), size), of_column + p.at);
      }
      if (by_rows) of_row[i] = max_of(largest);
    }
    of_all = *std::max_element(of_column, of_column + block.columns);
  }

  float of_all, of_row[kScaleBlock] = {}, of_column[kScaleBlock] = {};
};

void raise_to_largest(Tensor amax, const float* values, int64_t count) {
  *amax.data<float>() = std::max(*amax.data<float>(), *std::max_element(values, values + count));
}

// Writes a block's codes, whose rows are `stride` apart, to their place in the transposed matrix.
void write_transposed(const uint8_t* codes, int64_t stride, Block block, Tensor to) {
  for (int64_t j = 0; j < block.columns; ++j) {
    uint8_t* row = to.data<uint8_t>() + (block.column + j) * to.columns() + block.row;
    for (int64_t i = 0; i < block.rows; ++i) row[i] = codes[i * stride + j];
  }
}

void find_amax(const op::Amax& op, KernelContext& context) {
  float* partials = context.scratch(blocks_in(op.x));
  context.for_each(blocks_in(op.x), [&](int64_t index, int) HWY_ATTR {
    const Block block = block_of(op.x, index);
    partials[index] = Magnitudes(op.x, block, /*by_rows=*/false).of_all;
    if (!op.by_blocks()) return;
    float& amax = op.amax.data<
        float>()[ConstScaled(op.x, op.amax, Scaling::kBlock).scale_index(block.row, block.column)];
    amax = std::max(amax, partials[index]);
  });
  if (!op.by_blocks()) raise_to_largest(op.amax, partials, blocks_in(op.x));
}

// Returns the block's largest magnitude.
float quantize_block(const op::Quantize& op, Block block) {
  const Scaling scaling = op.scaling();
  const bool by_vectors = scaling == Scaling::kVector;
  const Fp8Format format(op.type());
  const Magnitudes found(op.x, block, by_vectors);
  const ConstScaled given(op.x, op.amax, scaling);
  const float amax =
      op.amax ? op.amax.data<float>()[given.scale_index(block.row, block.column)] : found.of_all;
  const float shared = fp8_multiplier(amax, op.type(), scaling);

  // Returns the multiplier of row `line` of this block of an output, and stores its inverse.
  const auto scale = [&](const Scaled& to, int64_t row, int64_t column, int64_t line, float own) {
    const float multiplier = by_vectors ? fp8_multiplier(own, op.type(), scaling) : shared;
    if (by_vectors || (line == 0 && (scaling == Scaling::kBlock || row + column == 0)))
      to.set_scale(to.scales.data<float>(), row + line, column, 1 / multiplier);
    return multiplier;
  };
  for (int64_t i = 0; op.out && i < block.rows; ++i) {
    const Vec multiplier = splat(scale(op.out, block.row, block.column, i, found.of_row[i]));
    const Row values = Row(op.x, block.row + i) + block.column;
    uint8_t* codes = op.out.values.data<uint8_t>() + (block.row + i) * op.x.columns();
    for (const Part p : Parts{block.columns})
      format.encode(values[p], multiplier, codes + block.column + p.at);
  }
  if (!op.transposed) return found.of_all;

  float multipliers[kScaleBlock];
  BlockCodes codes;
  for (int64_t j = 0; j < block.columns; ++j)
    multipliers[j] = scale(op.transposed, block.column, block.row, j, found.of_column[j]);
  for (int64_t i = 0; i < block.rows; ++i) {
    const Row values = Row(op.x, block.row + i) + block.column;
    for (const Part p : Parts{block.columns})
      format.encode(values[p], load(multipliers + p.at), codes[i] + p.at);
  }
  write_transposed(reinterpret_cast<uint8_t*>(codes), kScaleBlock, block, op.transposed.values);
  return found.of_all;
}

void quantize(const op::Quantize& op, KernelContext& context) {
  if (op.activation) execute(*op.activation, context);
  if (op.activation_backward) execute(*op.activation_backward, context);
  float* partials = context.scratch(blocks_in(op.x));
  context.for_each(blocks_in(op.x), [&](int64_t index, int) HWY_ATTR {
    partials[index] = quantize_block(op, block_of(op.x, index));
  });
  if (op.seen) raise_to_largest(op.seen, partials, blocks_in(op.x));
}

void transpose_fp8(const op::Transpose& op, KernelContext& context) {
  const ConstTensor x = op.x.values;
  context.for_each(blocks_in(x), [&](int64_t index, int) HWY_ATTR {
    const Block block = block_of(x, index);
    write_transposed(x.data<uint8_t>() + block.row * x.columns() + block.column, x.columns(), block,
                     op.out.values);
    if (op.x.scaling == Scaling::kTensor && index > 0) return;
    op.out.set_scale(op.out.scales.data<float>(), block.column, block.row,
                     op.x.scales.data<float>()[op.x.scale_index(block.row, block.column)]);
  });
}

// Widens a matrix exactly. Scales that are powers of two are applied, and a tensor's is returned.
float widen_fp8(const ConstScaled& from, Tensor to, KernelContext& context) {
  const Fp8Format format(from.values.type());
  const bool by_tensor = from.scaling == Scaling::kTensor;
  const auto* scales = from.scales.data<float>();
  const int64_t width = to.columns();
  context.for_each_row(to.rows(), width, [&](int64_t row) HWY_ATTR {
    const uint8_t* codes = from.values.data<uint8_t>() + row * width;
    const Row out(to, row);
    for (int64_t first = 0; first < width; first += kScaleBlock) {
      const Vec scale = splat(by_tensor ? 1 : scales[from.scale_index(row, first)]);
      for (const Part p : Parts{std::min(width, first + kScaleBlock), first})
        out.set(p, format.decode(codes + p.at) * scale);
    }
  });
  return by_tensor ? *scales : 1;
}

void multiply_fp8(const Fp8Product& op, KernelContext& context) {
  // The wider matmul wants a bias and an activation in the type of its inputs.
  const bool follows_c = op.bias || op.activation || op.activation_backward;
  const DType type = follows_c ? op.c.type() : DType::kBF16;
  const Shape a = op.a.whole().shape(), b = op.b.whole().shape();
  const auto memory = reinterpret_cast<uintptr_t>(
      context.operand_scratch((a.size() + b.size()) * size_of(type) / int64_t{sizeof(float)}));
  const Tensor wide_a(memory, type, a, Memory::kDevice);
  const Tensor wide_b(memory + wide_a.bytes(), type, b, Memory::kDevice);
  op::MatMul wide = op;
  wide.scale *=
      widen_fp8(op.scaled_a(), wide_a, context) * widen_fp8(op.scaled_b(), wide_b, context);
  wide.a = wide_a;
  wide.b = wide_b;
  execute(wide, context);
}

void update_amax(const op::UpdateAmax& op, KernelContext&) {
  for (int64_t i = 0; i < op.seen.size(); ++i)
    op.update(i, op.seen.data<float>(), op.history.data<float>(), op.amax.data<float>());
}

}  // namespace
}  // namespace megalith::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace megalith::cpu {
MEGALITH_DISPATCH(op::Amax, find_amax)
MEGALITH_DISPATCH(op::Quantize, quantize)
MEGALITH_DISPATCH(op::Transpose, transpose_fp8)
MEGALITH_DISPATCH(op::UpdateAmax, update_amax)
MEGALITH_DISPATCH(Fp8Product, multiply_fp8)
}  // namespace megalith::cpu
#endif
