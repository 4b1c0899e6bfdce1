// The experts of a mixture. Each choice of one of a rank's experts has a row in the matrices that
// they work on, and those rows are sorted by expert. The matrices have room for any routing, and
// the operations here touch only the rows in use.
#pragma once

#include "backend/ops/matmul.h"
#include "backend/ops/movement.h"
#include "backend/ops/router.h"
#include "tensor/arena.h"

namespace megalith::op {

// Gives each choice of the rank's experts a row, in the order of the experts and then of the
// tokens. Padding fills each expert's rows up to a multiple. If the rank has all the experts, the
// last one's padding takes the rest, so every row is in use.
struct SortByExpert {
  ConstTensor chosen;  // [tokens, k] int32, which differ within a token.
  Tensor offsets;      // [the rank's experts + 1] int32: each one's first row, and then the end.
  Tensor rows;         // Like `chosen`: each choice's row, or -1 if another rank has its expert.
  Tensor choices;      // [most_rows()] int32: each row's index in `chosen`, or -1.
  Partition share;     // Which of the experts the rank has.
  int64_t multiple = 1;

  constexpr int64_t experts() const { return offsets.size() - 1; }
  constexpr int64_t first_expert() const { return share.index * experts(); }
  constexpr bool uses_every_row() const { return share.count == 1; }
  int64_t most_rows() const {
    const int64_t most = chosen.rows() * std::min(chosen.columns(), experts());
    return round_up(most + experts() * (multiple - 1) - (multiple - 1), multiple);
  }

  // For the operands of the other operations, which are counted as if the experts were balanced.
  bool is_sorted(ConstTensor t) const { return is_matrix(t) && t.rows() == choices.size(); }
  int64_t usual_rows() const { return ceil_div(chosen.size(), share.count); }
  Operand reads(ConstTensor t) const {
    return input(t).moving(t.bytes() / choices.size() * usual_rows());
  }
  Operand writes(Tensor t) const { return {t, uses_every_row(), reads(t).bytes_moved}; }

  static constexpr std::string_view kName = "SortByExpert";
  Operands operands() const {
    return {input(chosen), output(offsets), output(rows), output(choices)};
  }
  void check() const {
    MEGALITH_CHECK(is_ids(chosen) && is_like(rows, chosen) && multiple > 0);
    MEGALITH_CHECK(has_form(offsets, DType::kI32, offsets.size()) && experts() > 0);
    MEGALITH_CHECK(has_form(choices, DType::kI32, most_rows()));
  }
};

// Copies each token to the rows of its choices. Padding gets zeros.
struct SpreadRows {
  SortByExpert order;  // It is only read, here and below.
  ConstTensor x;       // [tokens, width]
  Tensor out;          // [rows, width]

  static constexpr std::string_view kName = "SpreadRows";
  Operands operands() const {
    return {input(order.offsets), input(order.choices), input(x), order.writes(out)};
  }
  void check() const {
    MEGALITH_CHECK(order.is_sorted(out));
    MEGALITH_CHECK(has_form(x, out.type(), {order.chosen.rows(), out.columns()}));
  }
};

// out[t] = the sum of x's rows rows[t, 0], rows[t, 1] and so on, other than -1, or out[t] += that.
struct SumRows {
  ConstTensor x;     // [rows, width]
  ConstTensor rows;  // [tokens, k] int32
  Tensor out;        // [tokens, width]
  bool accumulate = false;

  static constexpr std::string_view kName = "SumRows";
  Operands operands() const {
    return {input(x).moving(rows.columns() * out.bytes()), input(rows),
            accumulate ? in_place(out) : output(out)};
  }
  void check() const {
    MEGALITH_CHECK(is_matrix(x) && is_ids(rows));
    MEGALITH_CHECK(has_form(out, x.type(), {rows.rows(), x.columns()}));
  }
};

// y = its choice's weight · op::Activation(x). Padding gets zeros.
struct ExpertActivation {
  SortByExpert order;
  ActivationKind kind = ActivationKind::kSwiglu;
  ClampedSwiglu clamp;
  ConstTensor x;        // [rows, width]
  ConstTensor weights;  // [tokens, k] fp32
  Tensor y;

  static constexpr std::string_view kName = "ExpertActivation";
  Operands operands() const {
    return {input(order.offsets), input(order.choices), order.reads(x), input(weights),
            order.writes(y)};
  }
  void check() const {
    MEGALITH_CHECK(order.is_sorted(x) && has_form(y, x.type(), activated_shape(kind, x)));
    MEGALITH_CHECK(has_form(weights, DType::kF32, order.chosen.shape()));
    MEGALITH_CHECK(!clamp || kind == ActivationKind::kSwiglu);
  }
};

struct ExpertActivationBackward {
  ExpertActivation forward;  // Its y is written again.
  ConstTensor dy;            // May be that y.
  Tensor dx;
  Tensor d_weights;  // += [tokens, k] fp32

  static constexpr std::string_view kName = "ExpertActivationBackward";
  Operands operands() const {
    Operands all = forward.operands();
    all.insert(all.end(), {forward.order.reads(dy), forward.order.writes(dx), in_place(d_weights)});
    return all;
  }
  void check() const {
    forward.check();
    MEGALITH_CHECK(is_like(dy, forward.y) && is_like(dx, forward.x));
    MEGALITH_CHECK(is_like(d_weights, forward.weights));
  }
};

// x += its choice's weight · its expert's bias, in every row but the padding.
struct ExpertBias {
  SortByExpert order;
  Tensor x;             // [rows, width]
  ConstTensor bias;     // [the rank's experts · width]
  ConstTensor weights;  // [tokens, k] fp32. If it is absent, they are 1.

  static constexpr std::string_view kName = "ExpertBias";
  Operands operands() const {
    return {input(order.chosen), input(order.choices), order.reads(x),
            order.writes(x),     input(bias),          input(weights)};
  }
  void check() const {
    MEGALITH_CHECK(order.is_sorted(x) && has_form(bias, x.type(), order.experts() * x.columns()));
    MEGALITH_CHECK(!weights || has_form(weights, DType::kF32, order.chosen.shape()));
  }
};

struct ExpertBiasBackward {
  ExpertBias forward;  // Its x is the gradient of x, and is only read.
  Tensor d_bias;       // += fp32. Optional, as is the next.
  Tensor d_weights;    // += [tokens, k] fp32

  static constexpr std::string_view kName = "ExpertBiasBackward";
  Operands operands() const {
    const SortByExpert& order = forward.order;
    return {input(order.chosen),    input(order.offsets), input(order.choices),
            order.reads(forward.x), input(forward.bias),  input(forward.weights),
            in_place(d_bias),       in_place(d_weights)};
  }
  void check() const {
    forward.check();
    MEGALITH_CHECK(!d_bias || has_form(d_bias, DType::kF32, forward.bias.shape()));
    MEGALITH_CHECK(!d_weights || is_like(d_weights, forward.weights));
  }
};

// One of a linear layer's three matmuls, for each expert on its own rows. The experts' weights are
// stacked: [experts · out, in].
struct GroupedMatMul {
  enum class Form {
    kOutput,          // c = a·bᵀ, where b is the weights.
    kInputGradient,   // c = a·b, likewise.
    kWeightGradient,  // c += aᵀ·b, where c is the weights' gradient.
  };
  SortByExpert order;
  Form form = Form::kOutput;
  ConstTensor a, b;
  Tensor c;
  bool accumulate = false;  // Adds to c in the first two forms too.
  float scale = 1;          // Multiplies the product.
  // Casts each expert's operands first, as a linear layer's are cast: with a scale for each, or for
  // each vector and block. b is cast to E4M3.
  struct Fp8 {
    DType a_type = DType::kE4M3;
    bool by_blocks = false;
    Tensor casts;  // [cast_bytes()] uint8
  };
  std::optional<Fp8> fp8;
  bool recurs =
      true;  // The same sizes will come again, so a GPU may take seconds to plan for them.

  // Calls run(operation) with all that an expert needs, if it has `count` rows from `first`.
  template <typename Run>
  void run_expert(int64_t expert, int64_t first, int64_t count, const Run& run) const {
    const MatMul matmul = of(expert, first, count);
    if (!fp8) return run(matmul);
    Arena arena(fp8->casts);
    run(in_fp8(matmul, arena, run));
  }
  int64_t cast_bytes() const {
    Arena arena = Arena::counting(Memory::kDevice);
    in_fp8(of(0, 0, a.rows()), arena, [](const auto&) {});
    return arena.peak();
  }

  static constexpr std::string_view kName = "GroupedMatMul";
  Operands operands() const {
    const bool sums_rows = form == Form::kWeightGradient;
    return {input(order.offsets), order.reads(a), sums_rows ? order.reads(b) : input(b),
            sums_rows ? in_place(c) : order.writes(c), scratch(fp8 ? fp8->casts : Tensor())};
  }
  double flops() const { return of(0, 0, std::min(order.usual_rows(), a.rows())).flops(); }
  std::string details() const { return fp8 ? " FP8" : ""; }
  void check() const {
    const bool sums_rows = form == Form::kWeightGradient;
    MEGALITH_CHECK(order.is_sorted(a) && order.is_sorted(sums_rows ? b : ConstTensor(c)));
    MEGALITH_CHECK((sums_rows ? c.rows() : b.rows()) % order.experts() == 0);
    MEGALITH_CHECK(!fp8 || order.multiple % (fp8->by_blocks ? kScaleBlock : kFp8Multiple) == 0);
    run_expert(0, 0, a.rows(), [](const auto& step) { step.check(); });
  }

 private:
  MatMul of(int64_t expert, int64_t first, int64_t count) const {
    const Partition own{int(expert), int(order.experts())};
    const ConstTensor rows = a.slice(first, count);
    if (form == Form::kWeightGradient) {
      return {.a = rows,
              .b = b.slice(first, count),
              .c = c.part(own),
              .transpose_a = true,
              .accumulate = true,
              .scale = scale};
    }
    return {.a = rows,
            .b = b.part(own),
            .c = c.slice(first, count),
            .transpose_b = form == Form::kOutput,
            .accumulate = accumulate,
            .scale = scale};
  }

  template <typename Run>
  MatMul in_fp8(MatMul matmul, Arena& arena, const Run& run) const {
    const auto cast = [&](ConstSubmatrix operand, bool transposes, DType type, Scaling in_blocks) {
      const ConstTensor x(operand.address(), operand.type(), {operand.rows(), operand.columns()},
                          Memory::kDevice);
      const Scaling scaling = fp8->by_blocks ? in_blocks : Scaling::kTensor;
      const Shape shape = transposes ? Shape(x.columns(), x.rows()) : x.shape();
      const Scaled out(arena.take(type, shape),
                       arena.take(DType::kF32, scales_shape(shape, scaling)), scaling);
      Quantize quantize{.x = x};
      (transposes ? quantize.transposed : quantize.out) = out;
      if (!fp8->by_blocks) {
        const Tensor amax = arena.take(DType::kF32, 1);
        run(Fill{amax});
        run(Amax{x, amax});
        quantize.amax = amax;
      }
      run(quantize);
      return out;
    };
    const Scaled left = cast(matmul.a, matmul.transpose_a, fp8->a_type, Scaling::kVector);
    const Scaled right = cast(matmul.b, !matmul.transpose_b, DType::kE4M3,
                              form == Form::kWeightGradient ? Scaling::kVector : Scaling::kBlock);
    return {.a = left.values,
            .b = right.values,
            .c = matmul.c,
            .transpose_b = true,
            .accumulate = matmul.accumulate,
            .scale = scale,
            .fp8 = {{left.scales, right.scales, left.scaling, right.scaling,
                     form == Form::kOutput && !fp8->by_blocks}}};
  }
};

}  // namespace megalith::op
