// Conformance of the casts to FP8, and of FP8 matmuls.
#include "backend/conformance.h"
#include "backend/emulation/elements.h"
#include "io/whole_file.h"
#include "support/models.h"

namespace megalith {
namespace {

using enum DType;
using enum Scaling;

// The multiplier of each element of x, from its definition.
Matrix multipliers_of(const Matrix& x, DType type, Scaling scaling,
                      std::optional<double> amax = {}) {
  const int64_t height = scaling == kTensor ? x.rows() : scaling == kBlock ? 128 : 1;
  const int64_t width = scaling == kTensor ? x.columns() : 128;
  Matrix largest(Shape(x.rows() / height, x.columns() / width)), multipliers(x.shape);
  for (int64_t i = 0; i < x.rows(); ++i) {
    for (int64_t j = 0; j < x.columns(); ++j)
      largest(i / height, j / width) = std::max(largest(i / height, j / width), std::abs(x(i, j)));
  }
  for (int64_t i = 0; i < x.rows(); ++i) {
    for (int64_t j = 0; j < x.columns(); ++j) {
      const double own = amax.value_or(largest(i / height, j / width));
      const float exact = own == 0 ? 1 : (type == kE4M3 ? 448.0F : 57344.0F) / float(own);
      multipliers(i, j) = scaling == kTensor ? exact : std::ldexp(1, std::ilogb(exact));
    }
  }
  return multipliers;
}

// What x stands for after its cast.
Matrix through_fp8(Matrix x, DType type, Scaling scaling, std::optional<double> amax = {}) {
  const Matrix multipliers = multipliers_of(x, type, scaling, amax);
  for (int64_t i = 0; i < std::ssize(x.values); ++i) {
    const auto multiplier = float(multipliers.values[i]);
    const uint8_t code = emulation::to_fp8(float(x.values[i]) * multiplier, type);
    x.values[i] = emulation::from_fp8(code, type) * (1 / multiplier);
  }
  return x;
}

double amax_of(const Matrix& x) {
  return std::abs(*std::ranges::max_element(x.values, {}, [](double v) { return std::abs(v); }));
}

class Fp8Conformance : public Conformance {
 protected:
  Scaled room(DType type, Shape shape, Scaling scaling, int parts = 1) {
    return {blank(shape, type), blank(scales_shape(shape, scaling, parts), kF32), scaling};
  }
  Tensor scalar(double value) { return put(Matrix(1, value), kF32).tensor; }

  // Rows and blocks of very different sizes, and a row of zeros.
  Operand uneven(Shape shape) {
    Matrix x = random(shape);
    for (int64_t i = 0; i < x.rows(); ++i) {
      for (int64_t j = 0; j < x.columns(); ++j)
        x(i, j) *= i == 3 ? 0 : std::ldexp(1, int(i % 5 + 2 * (j / 128) - j % 7 - 3 * (i / 128)));
    }
    return put(x);
  }

  Scaled cast(const Operand& x, DType type, Scaling scaling) {
    const Scaled out = room(type, x.shape, scaling);
    run(op::Quantize{x.tensor, scaling == kTensor ? scalar(amax_of(x)) : Tensor(), out});
    return out;
  }

  std::string codes_of(ConstTensor values) {
    std::string codes(values.size(), '\0');
    run(op::Copy{values, Tensor::on_host(codes.data(), values.type(), values.shape())});
    queue_->wait();
    return codes;
  }

  // Reads the scales as cuBLASLt does.
  Matrix values_of(const ConstScaled& m) {
    const std::string codes = codes_of(m.values);
    const Matrix scales = get(m.scales);
    EXPECT_TRUE(std::ranges::none_of(scales.values, [](double v) { return std::isnan(v); }));
    Matrix values(m.values.shape());
    for (int64_t i = 0; i < values.rows(); ++i) {
      for (int64_t j = 0; j < values.columns(); ++j) {
        values(i, j) = emulation::from_fp8(codes[i * values.columns() + j], m.values.type()) *
                       (m.scaling == kTensor   ? scales(0)
                        : m.scaling == kVector ? scales(j / 128, i)
                                               : scales(i / 128, j / 128));
      }
    }
    return values;
  }
};

INSTANTIATE_TEST_SUITE_P(Every, Fp8Conformance,
                         testing::Combine(testing::ValuesIn(subjects()),
                                          testing::Values(kF32, kBF16)),
                         Conformance::name_of_case);

// tests/peers/test_fp8.py holds the file to PyTorch's casts.
TEST_P(Fp8Conformance, CastsEveryBf16ValueAsPyTorchDoes) {
  Matrix all(Shape(256, 256));
  for (int bits = 0; bits < 65536; ++bits) all.values[bits] = from_bf16(bits);
  const Tensor x = put(all).tensor;
  std::string codes;
  for (const DType type : {kE4M3, kE5M2}) {
    const Scaled out = room(type, all.shape, kTensor);
    run(op::Quantize{x, scalar(largest_of(type)), out});
    codes += codes_of(out.values);
  }
  EXPECT_TRUE(codes == read_bytes(golden_folder("fp8") / "casts.bin"));
}

TEST_P(Fp8Conformance, Amax) {
  Matrix values = uneven({256, 128});
  values(5, 5) = NAN;
  const Operand x = put(values);
  values(5, 5) = 0;
  const Tensor low = scalar(0.001), high = scalar(1000),
               blocks = put(Matrix(Shape(2, 4)), kF32).tensor;
  for (const Tensor amax : {low, high, blocks}) run(op::Amax{x.tensor, amax});
  EXPECT_EQ(get(low)(0), amax_of(values));
  EXPECT_EQ(get(high)(0), 1000);
  const Matrix by_columns = reference::transposed(values);
  for (const int i : {0, 1})
    EXPECT_EQ(get(blocks)(i, 0), amax_of(reference::columns_of(by_columns, 128 * i, 128)));
}

TEST_P(Fp8Conformance, QuantizeAndTranspose) {
  for (const auto& [type, scaling, shape] : {std::tuple(kE4M3, kTensor, Shape(144, 48)),
                                             {kE5M2, kTensor, {16, 160}},
                                             {kE4M3, kVector, {128, 256}},
                                             {kE5M2, kVector, {256, 128}},
                                             {kE4M3, kBlock, {256, 128}}}) {
    const Operand x = uneven(shape);
    const Shape flipped(shape.columns(), shape.rows());
    op::Quantize op{.x = x.tensor,
                    .out = room(type, shape, scaling),
                    .transposed = room(type, flipped, scaling)};
    // An amax from an earlier step, under which the largest values saturate.
    const auto given = scaling == kTensor ? std::optional(amax_of(x) / 4) : std::nullopt;
    if (given) {
      op.amax = scalar(*given);
      op.seen = scalar(0);
    }
    run(op);
    const Matrix want = through_fp8(reference::transposed(x), type, scaling, given);
    EXPECT_TRUE(values_of(op.out).values == through_fp8(x, type, scaling, given).values);
    EXPECT_TRUE(values_of(op.transposed).values == want.values);
    EXPECT_TRUE(!given || get(op.seen)(0) == amax_of(x));
    if (scaling == kVector) continue;
    const Scaled transposed = room(type, flipped, scaling);
    run(op::Transpose{op.out, transposed});
    EXPECT_TRUE(values_of(transposed).values == want.values);
  }
}

TEST_P(Fp8Conformance, QuantizesRowsInParts) {
  const Operand x = uneven({48, 256});
  const Scaled out = room(kE4M3, x.shape, kVector, 3);
  run(op::Quantize{.x = x.tensor, .out = out});
  std::vector<double> values;
  for (const int part : {0, 1, 2})
    std::ranges::copy(values_of(out.part({part, 3})).values, std::back_inserter(values));
  EXPECT_TRUE(values == through_fp8(x, kE4M3, kVector).values);
}

TEST_P(Fp8Conformance, AFusedActivationChangesNoValue) {
  for (const ActivationKind kind : {ActivationKind::kSwiglu, ActivationKind::kGeluTanh}) {
    const Tensor x = random({32, 96}, 2).tensor, y = blank(op::activated_shape(kind, x));
    const op::Activation forward{kind, x, y};
    const op::ActivationBackward backward{kind, x, random(y.shape()).tensor, blank(x.shape()), y};
    for (const bool is_forward : {true, false}) {
      const Tensor made = is_forward ? y : backward.dx;
      op::Quantize fused{made, scalar(3), room(kE4M3, made.shape(), kTensor), {}, scalar(0)};
      if (is_forward) fused.activation = forward;
      if (!is_forward) fused.activation_backward = backward;
      run(fused);
      const Matrix got_y = get(y);
      run(is_forward ? Op(forward) : backward);
      EXPECT_TRUE(values_of(fused.out).values == through_fp8(get(made), kE4M3, kTensor, 3).values);
      EXPECT_EQ(get(fused.seen)(0), amax_of(get(made)));
      EXPECT_TRUE(is_forward || got_y.values == get(y).values);
    }
  }
}

TEST_P(Fp8Conformance, MatMul) {
  // Tensor cores keep only about 14 bits of an FP8 sum until they add it to the total.
  const double slack = std::get<Subject>(GetParam()).name == "gpu" ? 4e-3 : 2e-6;
  for (const auto& [a_type, a_scaling, b_scaling, m, n, k] :
       {std::tuple(kE4M3, kTensor, kTensor, 48, 32, 80),
        {kE5M2, kTensor, kTensor, 16, 48, 32},
        {kE4M3, kVector, kBlock, 32, 256, 256},
        {kE5M2, kVector, kVector, 32, 16, 256}}) {
    try {
      backend_->require_fp8(b_scaling);
    } catch (const Error& error) {
      GTEST_SKIP() << error.what();
    }
    const Operand a = random({m, k}), b = random({n, k}, 1 / std::sqrt(k)), c = random({m, n});
    const Scaled a8 = cast(a, a_type, a_scaling), b8 = cast(b, kE4M3, b_scaling);
    const Matrix want = reference::product(through_fp8(a, a_type, a_scaling),
                                           reference::transposed(through_fp8(b, kE4M3, b_scaling)));
    op::MatMul matmul{.a = a8.values, .b = b8.values, .c = blank({m, n}), .transpose_b = true};
    matmul.fp8 = {a8.scales, b8.scales, a_scaling, b_scaling,
                  a_type == kE4M3 && a_scaling == kTensor};
    run(matmul);
    EXPECT_TRUE(near(matmul.c.whole(), want, slack));

    const Operand bias = type() == kBF16 ? random(n) : Operand{Matrix(n), {}};
    matmul.bias = bias.tensor;
    matmul.residual = c.tensor;
    run(matmul);
    EXPECT_TRUE(near(matmul.c.whole(), want + c + bias, slack));

    matmul.residual = {};
    matmul.c = c.tensor;
    matmul.accumulate = true;
    run(matmul);
    EXPECT_TRUE(near(c.tensor, want + c + bias, slack));
  }
}

TEST_P(Fp8Conformance, GroupedMatMulCastsEachExpertApart) {
  using Form = op::GroupedMatMul::Form;
  using reference::product, reference::transposed;
  const double slack = std::get<Subject>(GetParam()).name == "gpu" ? 4e-3 : 2e-6;
  const auto rows_of = [](const Matrix& m, int64_t first, int64_t count) {
    return transposed(reference::columns_of(transposed(m), first, count));
  };
  for (const bool by_blocks : {false, true}) {
    try {
      backend_->require_fp8(by_blocks ? kBlock : kTensor);
    } catch (const Error& error) {
      GTEST_SKIP() << error.what();
    }
    const int64_t size = by_blocks ? 128 : 16;  // Of each side of each expert's matrices.
    op::SortByExpert order{put_ids({1, 0}).as(kI32, {2, 1}),
                           blank_ids(3),
                           blank_ids({2, 1}),
                           blank_ids(2 * size),
                           {},
                           size};
    run(order);
    const Operand a = random({2 * size, size}), b = random(a.shape, 1 / std::sqrt(size));
    for (const Form form : {Form::kOutput, Form::kInputGradient, Form::kWeightGradient}) {
      const bool sums_rows = form == Form::kWeightGradient;
      const DType a_type = form == Form::kOutput ? kE4M3 : kE5M2;
      op::GroupedMatMul matmul{order, form, a.tensor, b.tensor,
                               put(Matrix(a.shape), sums_rows ? kF32 : type()).tensor};
      matmul.fp8 = {a_type, by_blocks};
      matmul.fp8->casts = blank(matmul.cast_bytes() / 4, kF32).as(kU8, matmul.cast_bytes());
      run(matmul);
      for (const int expert : {0, 1}) {
        const Matrix left = rows_of(a, expert * size, size),
                     right = rows_of(b, expert * size, size);
        const Matrix want = product(
            through_fp8(sums_rows ? transposed(left) : left, a_type, by_blocks ? kVector : kTensor),
            transposed(through_fp8(form == Form::kOutput ? right : transposed(right), kE4M3,
                                   !by_blocks  ? kTensor
                                   : sums_rows ? kVector
                                               : kBlock)));
        EXPECT_TRUE(near(matmul.c.part({expert, 2}), want, slack));
      }
    }
  }
}

TEST_P(Fp8Conformance, UpdateAmax) {
  Matrix history(Shape(3, 4)), seen(4);
  history.values = {1, 1, 1, 0, 5, 5, 5, 0, 9, 9, 9, 0};
  seen.values = {2, 0, INFINITY, 3};
  for (const auto& [window, want] :
       {std::pair(3, std::vector<double>{10, 18, 18, 6}), {1, {4, 2, 2, 6}}}) {
    const op::UpdateAmax op{put(seen, kF32).tensor, put(history, kF32).tensor, blank(4, kF32),
                            window, 2};
    run(op);
    EXPECT_EQ(get(op.amax).values, want);
    EXPECT_EQ(get(op.history).values, std::vector<double>({2, 1, 1, 3, 1, 5, 5, 0, 5, 9, 9, 0}));
    EXPECT_EQ(get(op.seen).values, std::vector<double>(4));
  }
}

}  // namespace
}  // namespace megalith
