// Conformance of the operations on some heads of each row.
#include "backend/conformance.h"

namespace megalith {
namespace {

using enum DType;
using namespace reference;

constexpr int64_t kTokens = 21;
// Heads with gaps between them and at odd places, and heads that are whole vectors.
const HeadColumns kPlaces[] = {{{}, 3, 4, 13, 27}, {{}, 8, 2, 72}};

int64_t width_around(const HeadColumns& heads) {
  return heads.first + heads.count * heads.step + 8;
}

// Calls visit(token, column) for each element of the heads.
void for_each_element(const HeadColumns& heads, const auto& visit) {
  for (int64_t t = 0; t < kTokens; ++t) {
    for (int64_t at = 0; at < heads.count * heads.size; ++at)
      visit(t, heads.first + at / heads.size * heads.step + at % heads.size);
  }
}

// One row for each head of each token.
Matrix stacked(const HeadColumns& heads, const Matrix& matrix) {
  Matrix rows(Shape(kTokens * heads.count, heads.size));
  size_t next = 0;
  for_each_element(heads, [&](int64_t t, int64_t j) { rows.values[next++] = matrix(t, j); });
  return rows;
}

Matrix with_heads(const HeadColumns& heads, Matrix matrix, const Matrix& rows) {
  size_t next = 0;
  for_each_element(heads, [&](int64_t t, int64_t j) { matrix(t, j) = rows.values[next++]; });
  return matrix;
}

TEST_P(Conformance, ScaleLeavesOtherColumnsAlone) {
  for (const HeadColumns& heads : kPlaces) {
    for (const bool adds : {false, true}) {
      const Operand x = random({kTokens, width_around(heads)}), out = random(x.shape),
                    stored = random(1);
      Matrix want = out;
      for_each_element(heads, [&](int64_t t, int64_t j) {
        want(t, j) = adds ? out(t, j) + 0.75 * stored(0) * x(t, j) : 0.75 * x(t, j);
      });
      run(op::Scale{heads.of(x.tensor), heads.of(out.tensor), 0.75F, adds,
                    adds ? stored.tensor : Tensor()});
      EXPECT_TRUE(near(out.tensor, want));
    }
  }
}

TEST_P(Conformance, GatesAndTheirGradients) {
  for (const HeadColumns& heads : kPlaces) {
    for (const GateKind kind : {GateKind::kSigmoid, GateKind::kSilu, GateKind::kGeluTanh}) {
      const auto f = [&](double z) {
        if (kind != GateKind::kGeluTanh)
          return (kind == GateKind::kSilu ? z : 1) / (1 + std::exp(-z));
        return z * (1 + std::tanh(std::sqrt(2 / M_PI) * (z + 0.044715 * z * z * z))) / 2;
      };
      const Operand gate = random({kTokens, width_around(heads)}, 3), x = random(gate.shape);
      const Operand y = random(x.shape), dy = random(x.shape), d_gate = random(x.shape);
      Matrix want_y = y, want_dx = dy, want_d_gate = d_gate;
      for_each_element(heads, [&](int64_t t, int64_t j) {
        want_y(t, j) = f(gate(t, j)) * x(t, j);
        want_dx(t, j) = f(gate(t, j)) * dy(t, j);
        want_d_gate(t, j) =
            (f(gate(t, j) + 1e-4) - f(gate(t, j) - 1e-4)) / 2e-4 * x(t, j) * dy(t, j);
      });
      const auto of = [&](const Operand& each) { return heads.of(each.tensor); };
      run(op::Gate{kind, of(gate), of(x), of(y)});
      run(op::GateBackward{kind, of(gate), of(x), of(dy), of(d_gate), of(dy)});
      EXPECT_TRUE(near(y.tensor, want_y));
      EXPECT_TRUE(near(dy.tensor, want_dx));
      EXPECT_TRUE(near(d_gate.tensor, want_d_gate));
    }
  }
}

TEST_P(Conformance, HeadNormAndItsGradient) {
  for (const HeadColumns& heads : kPlaces) {
    for (const bool trained : {true, false}) {  // If not, the gain is constant and dx is added to.
      const Operand x = random({kTokens, width_around(heads)}), y = random(x.shape),
                    dy = random(x.shape);
      const Operand weight = random(heads.size), d_gain = random(heads.size, 1, kF32),
                    dx = trained ? dy : random(x.shape);
      const Matrix offsets(weight.shape, 0.5);
      const NormResult want = norm(NormKind::kRms, 1e-2, stacked(heads, x),
                                   trained ? offsets + weight : offsets, stacked(heads, dy));

      op::HeadNorm forward{1e-2F,
                           heads.of(x.tensor),
                           {trained ? weight.tensor : Tensor(), 0.5F},
                           heads.of(y.tensor)};
      run(forward);
      forward.y = heads.of(dy.tensor);
      run(op::HeadNormBackward{forward, heads.of(dx.tensor), !trained,
                               trained ? d_gain.tensor : Tensor()});
      EXPECT_TRUE(near(y.tensor, with_heads(heads, y, want.y)));
      EXPECT_TRUE(
          near(dx.tensor, with_heads(heads, dx, trained ? want.dx : want.dx + stacked(heads, dx))));
      EXPECT_TRUE(near(d_gain.tensor, trained ? want.d_gain + d_gain : Matrix(d_gain), 1e-5));
    }
  }
}

TEST_P(Conformance, HalvesOfAHeadAreNormalisedAsTheWhole) {
  for (const int64_t half : {13, 72}) {
    const Operand x = random({kTokens, 2 * half}), dy = random(x.shape), gain = random(2 * half);
    const NormResult want = norm(NormKind::kRms, 1e-2, x, gain, dy);
    const auto part = [&](Tensor whole, int index) {
      return HeadColumns{whole, index * half, 1, half};
    };
    const Operand gains[] = {put(transposed(columns_of(transposed(gain), 0, half))),
                             put(transposed(columns_of(transposed(gain), half, half)))};
    const auto gain_of = [&](int index) { return op::Gain{gains[index].tensor.as(type(), half)}; };

    Matrix squares(kTokens), dots(kTokens);
    for (const int index : {0, 1}) {
      const Tensor sums = blank(kTokens, kF32);
      run(op::HeadDot{part(x.tensor, index), part(x.tensor, index), {.offset = 1}, sums});
      std::ranges::transform(squares.values, get(sums).values, squares.values.begin(), std::plus());
      run(op::HeadDot{part(x.tensor, index), part(dy.tensor, index), gain_of(index), sums});
      std::ranges::transform(dots.values, get(sums).values, dots.values.begin(), std::plus());
    }
    const Tensor y = blank(x.shape), dx = blank(x.shape);
    for (const int index : {0, 1}) {
      op::HeadNorm forward{1e-2F,          part(x.tensor, index),     gain_of(index),
                           part(y, index), put(squares, kF32).tensor, 2};
      run(forward);
      forward.y = part(dy.tensor, index);
      run(op::HeadNormBackward{
          .forward = forward, .dx = part(dx, index), .dots = put(dots, kF32).tensor});
    }
    EXPECT_TRUE(near(y, want.y));
    EXPECT_TRUE(near(dx, want.dx));
  }
}

}  // namespace
}  // namespace megalith
