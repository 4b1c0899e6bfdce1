// Operations on some heads of each token's row, such as the queries of a fused projection.
#pragma once

#include "backend/ops/operand.h"

namespace megalith {

// `count` heads of `size` columns in each row of a matrix. A whole matrix converts to one head.
template <bool kWritable>
struct HeadsView {
  TensorView<kWritable> matrix;
  int64_t first = 0, count = 1, size = 0;
  int64_t step = 0;  // Columns from one head to the next.

  HeadsView() = default;
  template <bool kOther>
  HeadsView(const TensorView<kOther>& whole) requires(kOther || !kWritable)
      : HeadsView(whole, 0, 1, whole.columns()) {}
  HeadsView(TensorView<kWritable> matrix, int64_t first, int64_t count, int64_t size,
            int64_t step = 0)
      : matrix(matrix), first(first), count(count), size(size), step(step ? step : size) {}
  template <bool kOther>
  HeadsView(const HeadsView<kOther>& other) requires(kOther && !kWritable)
      : HeadsView(other.matrix, other.first, other.count, other.size, other.step) {}

  constexpr explicit operator bool() const { return bool(matrix); }
  constexpr int64_t tokens() const { return matrix.rows(); }
  // Heads are numbered through all tokens.
  constexpr int64_t total() const { return tokens() * count; }
  constexpr int64_t offset(int64_t token, int64_t head) const {
    return token * matrix.columns() + first + head * step;
  }
  constexpr int64_t offset(int64_t index) const { return offset(index / count, index % count); }

  // The same columns of a matrix of the same shape, such as this one's gradient.
  HeadsView<true> of(Tensor other) const { return {other, first, count, size, step}; }
  HeadsView as_one_head() const { return {matrix, first, 1, count * size}; }
  SubmatrixView<kWritable> columns() const {
    if (!matrix) return {};
    return {matrix, first, (count - 1) * step + size};
  }
};
using HeadColumns = HeadsView<true>;
using ConstHeadColumns = HeadsView<false>;

enum class GateKind { kSigmoid, kSilu, kGeluTanh };

namespace op {

// The columns between heads are not written, so two devices could not be compared on them.
inline Operand written(const HeadColumns& x, bool accumulate = false) {
  if (x.step != x.size)
    return scratch(x.columns()).moving(x.total() * x.size * size_of(x.matrix.type()));
  return accumulate ? in_place(x.columns()) : output(x.columns());
}
inline bool has_heads_like(const ConstHeadColumns& x, const ConstHeadColumns& other) {
  return is_matrix(x.matrix) && x.matrix.type() == other.matrix.type() &&
         x.tokens() == other.tokens() && x.count == other.count && x.size == other.size &&
         x.columns().columns() > 0;
}

// out = factor · x, or out += factor · x.
struct Scale {
  ConstHeadColumns x;
  HeadColumns out;  // May be x.
  float factor = 1;
  bool accumulate = false;
  ConstTensor stored_factor;  // [1], of x's type. Optional; it multiplies `factor`.

  static constexpr std::string_view kName = "Scale";
  Operands operands() const {
    return {input(x.columns()), input(stored_factor), written(out, accumulate)};
  }
  void check() const {
    MEGALITH_CHECK(has_heads_like(x, x) && has_heads_like(out, x));
    MEGALITH_CHECK(!stored_factor || has_form(stored_factor, x.matrix.type(), 1));
  }
};

// y = f(gate) · x
struct Gate {
  GateKind kind = GateKind::kSigmoid;
  ConstHeadColumns gate, x;
  HeadColumns y;

  static constexpr std::string_view kName = "Gate";
  Operands operands() const { return {input(gate.columns()), input(x.columns()), written(y)}; }
  void check() const {
    MEGALITH_CHECK(has_heads_like(gate, x) && has_heads_like(x, x) && has_heads_like(y, x));
  }
};

struct GateBackward {
  GateKind kind = GateKind::kSigmoid;
  ConstHeadColumns gate, x, dy;
  HeadColumns d_gate, dx;  // Either may be dy.

  static constexpr std::string_view kName = "GateBackward";
  Operands operands() const {
    return {input(gate.columns()), input(x.columns()), input(dy.columns()), written(d_gate),
            written(dx)};
  }
  void check() const {
    Gate{kind, gate, x, dx}.check();
    MEGALITH_CHECK(has_heads_like(dy, x) && has_heads_like(d_gate, x));
  }
};

// A norm's gain: `offset` plus the weight, if there is one.
struct Gain {
  ConstTensor weight;  // [size]
  float offset = 0;
};

// sums = each head's sum of a · b · gain
struct HeadDot {
  ConstHeadColumns a, b;
  Gain gain;
  Tensor sums;  // [tokens · heads] fp32

  static constexpr std::string_view kName = "HeadDot";
  Operands operands() const {
    return {input(a.columns()), input(b.columns()), input(gain.weight), output(sums)};
  }
  void check() const {
    MEGALITH_CHECK(has_heads_like(a, a) && has_heads_like(b, a) &&
                   has_form(sums, DType::kF32, a.total()));
    MEGALITH_CHECK(!gain.weight || has_form(gain.weight, a.matrix.type(), a.size));
  }
};

// RMSNorm over each head.
struct HeadNorm {
  float epsilon = 0;
  ConstHeadColumns x;
  Gain gain;
  HeadColumns y;
  // If x is one of several equal parts of each head: the sum of the parts' HeadDot of x with
  // itself.
  ConstTensor squares;
  int parts = 1;

  static constexpr std::string_view kName = "HeadNorm";
  Operands operands() const {
    return {input(x.columns()), input(gain.weight), input(squares), written(y)};
  }
  void check() const {
    MEGALITH_CHECK(has_heads_like(x, x) && has_heads_like(y, x));
    MEGALITH_CHECK(!gain.weight || has_form(gain.weight, x.matrix.type(), x.size));
    MEGALITH_CHECK(squares ? has_form(squares, DType::kF32, x.total()) : parts == 1);
  }
};

struct HeadNormBackward {
  HeadNorm forward;  // Its y is the gradient of y, and is only read.
  HeadColumns dx;    // May be that gradient.
  bool accumulate = false;
  Tensor d_gain;     // += [size] fp32. Optional.
  ConstTensor dots;  // With `squares`: the sum of the parts' HeadDot of x, dy and the gain.

  constexpr const HeadColumns& dy() const { return forward.y; }

  static constexpr std::string_view kName = "HeadNormBackward";
  Operands operands() const {
    return {input(forward.x.columns()),
            input(forward.gain.weight),
            input(forward.squares),
            input(dy().columns()),
            input(dots),
            written(dx, accumulate),
            in_place(d_gain)};
  }
  void check() const {
    forward.check();
    MEGALITH_CHECK(has_heads_like(dx, forward.x) &&
                   (!forward.squares || is_like(dots, forward.squares)));
    MEGALITH_CHECK(!d_gain || has_form(d_gain, DType::kF32, dx.size));
  }
};

}  // namespace op
}  // namespace megalith
