// FP8 matrices with their scales, and the operations that make them. The formulas are those of
// Transformer Engine.
#pragma once

#include <bit>
#include <optional>

#include "backend/ops/pointwise.h"

namespace megalith {

// Which elements of a matrix share a scale: all, 128 along a row, or a block of 128 x 128.
enum class Scaling : uint8_t { kTensor, kVector, kBlock };
inline constexpr int64_t kScaleBlock = 128;
// cuBLASLt takes FP8 matrices only if their rows are a multiple of 16 bytes long.
inline constexpr int64_t kFp8Multiple = 16;

// The shape of a matrix's scales, as cuBLASLt lays them out. Vector scales lie transposed, so rows
// that will be multiplied separately must be made as separate `parts`, one below another.
inline Shape scales_shape(Shape matrix, Scaling scaling, int parts = 1) {
  const int64_t across = matrix.columns() / kScaleBlock;
  if (scaling == Scaling::kVector) return {parts * across, matrix.rows() / parts};
  return scaling == Scaling::kBlock ? Shape(matrix.rows() / kScaleBlock, round_up(across, 4)) : 1;
}

// What values up to `amax` are multiplied by, to fill the type's range. Block scaling takes powers
// of two. The upper limit keeps the inverse a normal number.
constexpr float fp8_multiplier(float amax, DType type, Scaling scaling) {
  if (!(amax > 0 && amax <= 0x1.FFFFFEp127F)) return 1;
  const float exact = largest_of(type) / amax, limited = exact < 0x1p126F ? exact : 0x1p126F;
  if (scaling == Scaling::kTensor) return limited;
  return std::bit_cast<float>(std::bit_cast<uint32_t>(limited) & 0xFF800000);
}

// An FP8 matrix, which stands for `values` times `scales`. A matrix of another type converts to one
// with no scales, so the code around a matmul need not ask which it has.
template <bool kWritable>
struct ScaledView {
  TensorView<kWritable> values, scales;
  Scaling scaling = Scaling::kTensor;

  ScaledView() = default;
  template <bool kOther>
  ScaledView(const TensorView<kOther>& plain) requires(kOther || !kWritable) : values(plain) {}
  ScaledView(TensorView<kWritable> values, TensorView<kWritable> scales, Scaling scaling)
      : values(values), scales(scales), scaling(scaling) {}
  template <bool kOther>
  ScaledView(const ScaledView<kOther>& other) requires(kOther && !kWritable)
      : ScaledView(other.values, other.scales, other.scaling) {}

  constexpr explicit operator bool() const { return bool(values); }
  bool is_fp8() const { return megalith::is_fp8(values.type()); }
  ScaledView part(Partition rows) const {
    return {values.part(rows), scaling == Scaling::kTensor ? scales : scales.part(rows), scaling};
  }

  // The index in `scales` of an element's scale.
  constexpr int64_t scale_index(int64_t row, int64_t column) const {
    const int64_t width = scales.columns(), across = values.columns() / kScaleBlock;
    if (scaling == Scaling::kTensor) return 0;
    if (scaling == Scaling::kBlock) return row / kScaleBlock * width + column / kScaleBlock;
    return (row / width * across + column / kScaleBlock) * width + row % width;
  }
  // Sets an element's scale in `all`, the data of `scales`. The last block in a row of blocks also
  // clears the padding after it.
  constexpr void set_scale(float* all, int64_t row, int64_t column, float scale) const {
    int64_t index = scale_index(row, column);
    all[index] = scale;
    if (scaling != Scaling::kBlock || column + kScaleBlock < values.columns()) return;
    while (++index % scales.columns() != 0) all[index] = 0;
  }
};
using Scaled = ScaledView<true>;
using ConstScaled = ScaledView<false>;

namespace op {

inline bool has_fp8_sizes(ConstTensor t) {
  return t.memory() == Memory::kDevice && t.shape().rank() == 2 && t.size() > 0 &&
         t.rows() % kFp8Multiple == 0 && t.columns() % kFp8Multiple == 0 && t.address() % 16 == 0;
}
inline bool is_fp8_matrix(const ConstScaled& m, Shape shape) {
  const int parts = m.scaling == Scaling::kVector ? int(shape.rows() / m.scales.columns()) : 1;
  return m.is_fp8() && has_fp8_sizes(m.values) && m.values.shape() == shape &&
         (m.scaling == Scaling::kTensor || shape.columns() % kScaleBlock == 0) &&
         (m.scaling != Scaling::kBlock || shape.rows() % kScaleBlock == 0) && parts > 0 &&
         has_form(m.scales, DType::kF32, scales_shape(shape, m.scaling, parts)) &&
         m.scales.address() % 16 == 0;
}
inline bool is_fp8_transpose(const ConstScaled& m, ConstTensor of) {
  return is_fp8_matrix(m, {of.columns(), of.rows()});
}

// Raises `amax` to the largest magnitude in x, or in each of its blocks. NaNs do not count.
struct Amax {
  ConstTensor x;
  Tensor amax;  // fp32, in the shape of tensor scales or of block scales.

  constexpr bool by_blocks() const { return amax.shape().rank() == 2; }

  static constexpr std::string_view kName = "Amax";
  Operands operands() const { return {input(x), in_place(amax)}; }
  void check() const {
    const Scaling scaling = by_blocks() ? Scaling::kBlock : Scaling::kTensor;
    MEGALITH_CHECK(is_matrix(x) && has_fp8_sizes(x));
    MEGALITH_CHECK(has_form(amax, DType::kF32, scales_shape(x.shape(), scaling)));
  }
};

// Casts x times fp8_multiplier() to FP8, and stores the multiplier's inverse as the scale. It
// rounds to nearest even. A finite value beyond the range saturates, and any other becomes NaN.
// Vector scales run along the rows of each output, so the two outputs then round differently.
struct Quantize {
  ConstTensor x;
  // fp32, in the shape of the scales. Tensor scaling needs it, block scaling measures x if it is
  // absent, and vector scaling always does.
  ConstTensor amax;
  Scaled out, transposed;  // Either may be absent.
  Tensor seen;             // [1] fp32, as in op::Amax. Optional, and only with tensor scaling.

  // The prologue: at most one of these makes x, which is then left undefined. It needs tensor
  // scaling, and no transposed output.
  std::optional<Activation> activation;
  std::optional<ActivationBackward> activation_backward;

  constexpr Scaling scaling() const { return out ? out.scaling : transposed.scaling; }
  constexpr DType type() const { return (out ? out : transposed).values.type(); }

  static constexpr std::string_view kName = "Quantize";
  Operands operands() const {
    Operands all{input(amax),
                 in_place(seen),
                 output(out.values),
                 output(out.scales),
                 output(transposed.values),
                 output(transposed.scales)};
    if (const auto& back = activation_backward) {
      all.insert(all.end(), {input(back->x), input(back->dy), scratch(back->dx), output(back->y)});
    } else if (activation) {
      all.insert(all.end(), {input(activation->x), scratch(activation->y)});
    } else {
      all.push_back(input(x));
    }
    return all;
  }
  void check() const {
    MEGALITH_CHECK(is_matrix(x) && has_fp8_sizes(x) && (out || transposed));
    MEGALITH_CHECK(!out || is_fp8_matrix(out, x.shape()));
    MEGALITH_CHECK(!transposed ||
                   (is_fp8_transpose(transposed, x) && transposed.scaling == scaling() &&
                    transposed.values.type() == type()));
    MEGALITH_CHECK(amax ? scaling() != Scaling::kVector &&
                              has_form(amax, DType::kF32, scales_shape(x.shape(), scaling()))
                        : scaling() != Scaling::kTensor);
    MEGALITH_CHECK(!seen || (is_scalar(seen) && scaling() == Scaling::kTensor));
    if (!activation && !activation_backward) return;
    activation ? activation->check() : activation_backward->check();
    const ConstTensor made = activation ? activation->y : activation_backward->dx;
    MEGALITH_CHECK(made.address() == x.address() && is_like(made, x));
    MEGALITH_CHECK(!(activation && activation_backward) && !transposed);
    MEGALITH_CHECK(scaling() == Scaling::kTensor);
  }
};

// Transposes an FP8 matrix that has tensor scaling or block scaling, which changes no value.
struct Transpose {
  ConstScaled x;
  Scaled out;

  static constexpr std::string_view kName = "Transpose";
  Operands operands() const {
    return {input(x.values), input(x.scales), output(out.values), output(out.scales)};
  }
  void check() const {
    MEGALITH_CHECK(is_fp8_matrix(x, x.values.shape()) && is_fp8_transpose(out, x.values));
    MEGALITH_CHECK(x.values.type() == out.values.type() && x.scaling == out.scaling);
    MEGALITH_CHECK(x.scaling != Scaling::kVector);
  }
};

// Ends a step of delayed scaling. Each tensor's `seen` goes to the front of its history, unless it
// is 0 or not finite, and is cleared. `amax` is then what the next step will scale for.
struct UpdateAmax {
  Tensor seen;     // [tensors] fp32, as are the others.
  Tensor history;  // [steps, tensors], with the newest step first.
  Tensor amax;
  int64_t window = 1;  // amax is the largest of this many steps,
  float headroom = 1;  // times this.

  // The work for one tensor, given the data of the three above.
  constexpr void update(int64_t i, float* all_seen, float* steps, float* all_amax) const {
    const bool records = all_seen[i] > 0 && all_seen[i] <= 0x1.FFFFFEp127F;
    float moving = all_seen[i], largest = 0;
    for (int64_t step = 0; step < history.rows(); ++step) {
      float& entry = steps[step * history.columns() + i];
      const float newer = records ? moving : entry;
      moving = entry;
      entry = newer;
      if (step < window && newer > largest) largest = newer;
    }
    all_seen[i] = 0;
    all_amax[i] = largest * headroom;
  }

  static constexpr std::string_view kName = "UpdateAmax";
  Operands operands() const { return {in_place(seen), in_place(history), output(amax)}; }
  void check() const {
    MEGALITH_CHECK(is_matrix(history) && history.type() == DType::kF32 && window > 0);
    MEGALITH_CHECK(has_form(seen, DType::kF32, history.columns()) && is_like(amax, seen));
  }
};

}  // namespace op
}  // namespace megalith
