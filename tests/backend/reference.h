// The operations as plain loops in double precision, written from their definitions.
#pragma once

#include <vector>

#include "backend/ops.h"

namespace megalith::reference {

struct Matrix {
  Matrix() = default;
  explicit Matrix(Shape shape, double value = 0) : shape(shape), values(shape.size(), value) {}

  int64_t rows() const { return shape.rows(); }
  int64_t columns() const { return shape.columns(); }
  double& operator()(int64_t i, int64_t j = 0) { return values[i * columns() + j]; }
  double operator()(int64_t i, int64_t j = 0) const { return values[i * columns() + j]; }

  Shape shape;
  std::vector<double> values;
};

Matrix operator+(Matrix a, const Matrix& b);  // A vector b is added to each row.
Matrix transposed(const Matrix& a);
Matrix product(const Matrix& a, const Matrix& b);
Matrix column_sums(const Matrix& a);
Matrix rounded(Matrix a, DType type);
Matrix columns_of(const Matrix& a, int64_t first, int64_t count);

double dropout_factor(const Dropout& dropout, int64_t row, int64_t column, int64_t head = 0);
Matrix dropped(Matrix a, const Dropout& dropout);

struct NormResult {
  Matrix y, dx, d_gain;
};
NormResult norm(NormKind kind, double epsilon, const Matrix& x, const Matrix& gain,
                const Matrix& dy);

struct ActivationResult {
  Matrix y, dx;
};
ActivationResult activation(ActivationKind kind, const Matrix& x, const Matrix& dy);

struct LossResult {
  Matrix losses, d_logits;
};
LossResult cross_entropy(const Matrix& logits, int64_t vocab, const std::vector<int32_t>& labels,
                         const Matrix& weights, double loss_scale);

struct AttentionResult {
  Matrix out, log_sums, d_qkv, d_key_bias;
};
// Of `op`, only the heads, the sequence length, the window, the dropout and the cap are used.
AttentionResult attention(const op::Attention& op, const Matrix& qkv,
                          const std::vector<int32_t>& first_key, const Matrix& d_out,
                          const Matrix* key_bias = nullptr);

// One sequence under Dynamic Memory Compression, token by token, with no rotation.
Matrix merged_attention(Heads heads, Dmc dmc, const Matrix& qkv);

}  // namespace megalith::reference
