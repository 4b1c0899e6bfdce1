// Conformance of the operations that work row by row. Odd sizes reach the vectors' tails, and
// multiples of 8 the paths that need alignment.
#include "backend/conformance.h"

namespace megalith {
namespace {

using enum DType;
using namespace reference;

constexpr Dropout kDropout{.p = 0.25F, .key = {7, 3, 11}, .first_token = 1000};
const Shape kShapes[] = {{1, 1}, {5, 37}, {70, 136}, {3, 2312}};

TEST_P(Conformance, EventsOrderTwoQueues) {
  const Operand x = random({9, 33});
  const Tensor middle = blank(x.shape), last = blank(x.shape);
  const std::unique_ptr<Queue> other = backend_->make_queue();
  other->run(op::Copy{x.tensor, middle});
  queue_->wait_for(other->record());
  run(op::Copy{middle, last});
  EXPECT_TRUE(near(last, x, 0));
}

TEST_P(Conformance, CastRoundsToNearestEvenAndKeepsSpecials) {
  Matrix values = random(70'001, 100, kF32);
  const double specials[] = {1 + 0x1p-8, 1 + 0x3p-8, 1 + 0x1p-11, 1 + 0x3p-11, 65519, 65520,
                             -1e30,      0x1p-24,    0x1p-25,     0x3p-25,     -0.0,  INFINITY};
  std::ranges::copy(specials, values.values.begin());
  const Tensor narrow = blank(values.shape), wide = blank(values.shape, kF32);
  run(op::Cast{put(values, kF32).tensor, narrow});
  run(op::Cast{narrow, wide});
  EXPECT_EQ(get(narrow).values, rounded(values, type()).values);
  EXPECT_EQ(get(wide).values, rounded(values, type()).values);

  run(op::Cast{blank(values.shape, kF32), narrow});
  EXPECT_TRUE(std::isnan(get(narrow)(0)));
}

TEST_P(Conformance, Fill) {
  for (const float value : {0.0F, 1.5F}) {
    const Tensor out = blank(40'003);
    run(op::Fill{out, value});
    EXPECT_TRUE(near(out, Matrix(out.shape(), value), 0));
  }
}

TEST_P(Conformance, FillNormal) {
  const RandomKey key{5, 6, 7};
  Matrix expected(Shape(13, 139));
  for (int64_t i = 0; i < expected.rows(); ++i) {
    for (int64_t j = 0; j < expected.columns(); ++j) {
      const auto words = draw(key, j / 4, i, 0);
      const double radius = 0.5 * std::sqrt(-2 * std::log(double(uniform(words[j & 2]))));
      const double angle = 2 * M_PI * uniform(words[(j & 2) + 1]);
      expected(i, j) = radius * (j % 2 ? std::sin(angle) : std::cos(angle));
    }
  }
  const Tensor out = blank(expected.shape, kF32);
  run(op::FillNormal{out, 0.5F, key});
  EXPECT_TRUE(near(out, expected));
}

TEST_P(Conformance, GatherAndScatterAdd) {
  for (const Shape shape : {Shape(5, 37), Shape(700, 136)}) {
    const std::vector<int32_t> ids = random_ids(shape.rows(), 11);
    const Operand table = random({12, shape.columns()}), rows = random(shape);
    const Operand sums = random(table.shape, 1, kF32);
    Matrix gathered(shape), scattered = sums;
    for (int64_t t = 0; t < shape.rows(); ++t) {
      for (int64_t j = 0; j < shape.columns(); ++j) {
        gathered(t, j) = table(ids[t], j);
        scattered(ids[t], j) += rows(t, j);
      }
    }
    const Tensor out = blank(shape), on_device = put_ids(ids);
    run(op::ScatterAdd{rows.tensor, on_device, sums.tensor});
    run(op::Embedding{table.tensor, on_device, out});
    run(op::Embedding{table.tensor, on_device, rows.tensor, /*accumulate=*/true});
    EXPECT_TRUE(near(sums.tensor, scattered, 1e-5));
    EXPECT_TRUE(near(out, gathered, 0));
    EXPECT_TRUE(near(rows.tensor, gathered + rows));
  }
}

TEST_P(Conformance, ColumnSum) {
  for (const Shape shape : {Shape(1, 1), Shape(70, 136), Shape(4500, 19)}) {
    const Operand x = random(shape), sums = random(shape.columns(), 1, kF32);
    run(op::ColumnSum{x.tensor, sums.tensor});
    EXPECT_TRUE(near(sums.tensor, column_sums(x) + sums, 1e-5));
  }
}

TEST_P(Conformance, DropoutAdd) {
  for (const Shape shape : kShapes) {
    for (const Dropout& dropout : {Dropout(), kDropout}) {
      const Operand branch = random(shape), residual = random(shape);
      const Tensor out = blank(shape);
      run(op::DropoutAdd{branch.tensor, dropout, residual.tensor, out});
      run(op::DropoutAdd{.branch = branch.tensor, .dropout = dropout, .out = branch.tensor});
      EXPECT_TRUE(near(out, dropped(branch, dropout) + residual));
      EXPECT_TRUE(near(branch.tensor, dropped(branch, dropout)));
    }
  }
}

TEST_P(Conformance, AReplayedDropoutFollowsTheStepOnTheDevice) {
  const Operand branch = random({5, 77});
  const Tensor step = put_ids({0}), out = blank(branch.shape);
  op::DropoutAdd recorded{.branch = branch.tensor, .dropout = kDropout, .out = out};
  recorded.dropout.step = step;
  for (const int32_t later : {1, 40}) {
    run(op::Copy{put_ids({later}), step});
    run(recorded);
    Dropout expected = kDropout;
    expected.key.step += later;
    EXPECT_TRUE(near(out, dropped(branch, expected)));
  }
}

TEST_P(Conformance, DropoutAddTakesSomeColumnsOfAWiderRow) {
  const Operand branch = random({5, 77});
  Dropout dropout = kDropout;
  dropout.first_block = 3;
  run(op::DropoutAdd{branch.tensor, dropout, {}, branch.tensor});
  EXPECT_TRUE(near(branch.tensor, dropped(branch, dropout)));
}

TEST_P(Conformance, NormAndItsGradient) {
  for (const Shape shape : kShapes) {
    for (const NormKind kind : {NormKind::kLayer, NormKind::kRms}) {
      const bool full = kind == NormKind::kLayer;  // With every optional tensor.
      const float offset = full ? 0 : 1;
      const int64_t width = shape.columns();
      const Operand x = put(Matrix(shape, 3) + random(shape)), branch = random(shape);
      const Operand gain = random(width), bias = random(width), dy = random(shape);
      const Operand d_residual = random(shape);
      const Operand d_gain = random(width, 1, kF32), d_bias = random(width, 1, kF32);
      const Tensor sum = blank(shape), y = blank(shape), dx = blank(shape);
      const Tensor stats = blank({shape.rows(), 2}, kF32);
      const auto if_full = [&](Tensor tensor) { return full ? tensor : Tensor(); };

      run(op::Norm{kind, 1e-2F, x.tensor, if_full(branch.tensor), kDropout, if_full(sum),
                   gain.tensor, if_full(bias.tensor), y, stats, offset});
      const Tensor input = full ? sum : x.tensor;
      run(op::NormBackward{kind, input, gain.tensor, stats, dy.tensor, if_full(d_residual.tensor),
                           dx, d_gain.tensor, if_full(d_bias.tensor), offset});

      const NormResult want = norm(kind, 1e-2, get(input), gain + Matrix(gain.shape, offset), dy);
      EXPECT_TRUE(near(input, full ? dropped(branch, kDropout) + x : Matrix(x)));
      EXPECT_TRUE(near(y, full ? want.y + bias : want.y));
      EXPECT_TRUE(near(dx, full ? want.dx + d_residual : want.dx));
      EXPECT_TRUE(near(d_gain.tensor, want.d_gain + d_gain, 1e-5));
      EXPECT_TRUE(near(d_bias.tensor, full ? column_sums(dy) + d_bias : Matrix(d_bias), 1e-5));

      const Tensor of_frozen = blank(shape);
      run(op::NormBackward{
          kind, input, gain.tensor, stats, dy.tensor, {}, of_frozen, {}, {}, offset});
      EXPECT_TRUE(near(of_frozen, want.dx));
    }
  }
}

TEST_P(Conformance, Rotary) {
  for (const auto& [heads, pairs] :
       {std::pair(Heads{4, 2, 27}, 5), std::pair(Heads{2, 1, 64}, 32)}) {
    for (const bool inverse : {false, true}) {
      const Operand qkv = random({19, heads.qkv_width()}),
                    table = random({30, 2 * pairs}, 0.5, kF32);
      const std::vector<int32_t> positions = random_ids(qkv.rows(), 30);
      const Operand of_queries =
          2 * pairs == heads.size ? random(table.shape, 0.5, kF32) : Operand();
      Matrix want = qkv;
      for (int64_t t = 0; t < qkv.rows(); ++t) {
        for (int64_t at = 0; at < heads.query_width() + heads.kv_width(); at += heads.size) {
          for (int64_t i = 0; i < pairs; ++i) {
            const Matrix& angles =
                of_queries.tensor && at < heads.query_width() ? of_queries : table;
            const double cos = angles(positions[t], i), a = qkv(t, at + i),
                         b = qkv(t, at + pairs + i);
            const double sin = angles(positions[t], pairs + i) * (inverse ? -1 : 1);
            want(t, at + i) = a * cos - b * sin;
            want(t, at + pairs + i) = b * cos + a * sin;
          }
        }
      }
      run(op::Rotary{heads, qkv.tensor, put_ids(positions), table.tensor, inverse,
                     of_queries.tensor});
      EXPECT_TRUE(near(qkv.tensor, want));
    }
  }
}

TEST_P(Conformance, ActivationsAndTheirGradients) {
  using enum ActivationKind;
  for (const ActivationKind kind : {kGeluTanh, kGeluErf, kSwiglu, kGeglu}) {
    for (const auto& [width, std_dev] :
         {std::pair(37, 2.0), std::pair(136, 2.0), std::pair(8, 90.0)}) {
      const bool gated = is_gated(kind);
      const Operand x = random({21, gated ? 2 * width : width}, std_dev), dy = random({21, width});
      const ActivationResult want = activation(kind, x, dy);
      const Tensor y = blank(dy.shape), dx = gated ? blank(x.shape) : dy.tensor;
      const Tensor y_again = blank(dy.shape);
      run(op::Activation{kind, x.tensor, y});
      run(op::ActivationBackward{kind, x.tensor, dy.tensor, dx, y_again});
      EXPECT_TRUE(near(y, want.y));
      EXPECT_TRUE(near(dx, want.dx));
      EXPECT_EQ(get(y_again).values, get(y).values);
    }
  }
}

TEST_P(Conformance, CrossEntropy) {
  for (const auto& [vocab, columns] : {std::pair(1, 1), {37, 37}, {101, 128}, {9001, 9024}}) {
    const Operand logits = random({6, columns}, 5), weights = random(6, 1, kF32);
    const std::vector<int32_t> labels = random_ids(6, vocab);
    const auto [want_losses, want_gradient] = cross_entropy(logits, vocab, labels, weights, 8);
    op::CrossEntropy loss{logits.tensor, vocab, put_ids(labels), weights.tensor, blank(6, kF32)};
    run(loss);
    EXPECT_TRUE(near(loss.losses, want_losses));
    EXPECT_TRUE(near(logits.tensor, logits, 0));

    loss.losses = blank(6, kF32);
    loss.loss_scale = put(Matrix(1, 8), kF32).tensor;
    run(loss);
    EXPECT_TRUE(near(loss.losses, want_losses));
    EXPECT_TRUE(near(logits.tensor, want_gradient));
  }
}

TEST_P(Conformance, CrossEntropyWithZLoss) {
  constexpr int64_t kVocab = 101;
  const Operand logits = random({6, 128}, 5), weights = random(6, 1, kF32);
  const std::vector<int32_t> labels = random_ids(6, kVocab);
  auto [losses, gradient] = cross_entropy(logits, kVocab, labels, weights, 8);
  for (int64_t t = 0; t < 6; ++t) {
    double total = 0;
    for (int64_t i = 0; i < kVocab; ++i) total += std::exp(logits(t, i));
    for (int64_t i = 0; i < kVocab; ++i)
      gradient(t, i) +=
          8 * weights(t) * 2 * 0.05 * std::log(total) * std::exp(logits(t, i)) / total;
  }
  const op::CrossEntropy loss{.logits = logits.tensor,
                              .vocab = kVocab,
                              .labels = put_ids(labels),
                              .weights = weights.tensor,
                              .losses = blank(6, kF32),
                              .loss_scale = put(Matrix(1, 8), kF32).tensor,
                              .z_loss = 0.05F};
  run(loss);
  EXPECT_TRUE(near(loss.losses, losses));
  EXPECT_TRUE(near(logits.tensor, gradient));
}

TEST_P(Conformance, CrossEntropyOfCappedLogits) {
  constexpr float kCap = 4;
  for (const auto& [vocab, columns] : {std::pair(37, 37), {101, 128}}) {
    const Operand raw = random({6, columns}, 5), weights = random(6, 1, kF32);
    const std::vector<int32_t> labels = random_ids(6, vocab);
    Matrix want = raw;
    for (double& value : want.values) value = kCap * std::tanh(value / kCap);
    run(op::SoftCap{raw.tensor, kCap});
    EXPECT_TRUE(near(raw.tensor, want));

    const Matrix capped = get(raw.tensor);
    auto [losses, gradient] = cross_entropy(capped, vocab, labels, weights, 8);
    for (size_t i = 0; i < capped.values.size(); ++i)
      gradient.values[i] *= 1 - std::pow(capped.values[i] / kCap, 2);
    const op::CrossEntropy loss{.logits = raw.tensor,
                                .vocab = vocab,
                                .labels = put_ids(labels),
                                .weights = weights.tensor,
                                .losses = blank(6, kF32),
                                .loss_scale = put(Matrix(1, 8), kF32).tensor,
                                .soft_cap = kCap};
    run(loss);
    EXPECT_TRUE(near(loss.losses, losses));
    EXPECT_TRUE(near(raw.tensor, gradient));
  }
}

TEST_P(Conformance, Dpo) {
  constexpr double kBeta = 0.3, kShare = 0.25;
  // An empty pair, a gap between two, and margins that would overflow a plain formula.
  const std::vector<int32_t> bounds{0, 1, 2, 2, 40, 90, 90, 90, 90, 95, 120, 130, 130, 131, 140};
  Matrix losses = random(150, 1, kF32), mask(150), before = random({5, 2}, 1, kF32);
  for (int64_t t = 0; t < 150; ++t) losses(t) = std::abs(losses(t)) * (mask(t) = t % 7 != 3);
  before(3, 0) = -2000, before(4, 1) = -2000;
  const Operand old_weights = random(150, 1, kF32);
  Matrix weights = old_weights, log_probs(before.shape), metrics(Shape(5, op::Dpo::kMetrics));
  for (int64_t pair = 0; pair < 5; ++pair) {
    const int32_t first = bounds[3 * pair], middle = bounds[3 * pair + 1],
                  end = bounds[3 * pair + 2];
    for (int32_t t = first; t < end; ++t) log_probs(pair, t >= middle) -= losses(t);
    const double good = kBeta * (log_probs(pair, 0) - before(pair, 0)),
                 bad = kBeta * (log_probs(pair, 1) - before(pair, 1));
    const double values[] = {std::log1p(std::exp(bad - good)), good, bad, double(good > bad)};
    for (int j = 0; j < 4 && first < end; ++j) metrics(pair, j) = kShare * values[j];
    for (int32_t t = first; t < end; ++t)
      weights(t) = mask(t) * (t < middle ? 1 : -1) * kShare * kBeta / (1 + std::exp(good - bad));
  }
  const op::Dpo dpo{kBeta,
                    put(losses, kF32).tensor,
                    put(mask, kF32).tensor,
                    put_ids(bounds).as(kI32, {5, 3}),
                    put(before, kF32).tensor,
                    put(Matrix(1, kShare), kF32).tensor,
                    blank(before.shape, kF32),
                    blank(metrics.shape, kF32),
                    old_weights.tensor};
  run(dpo);
  EXPECT_TRUE(near(dpo.log_probs, log_probs));
  EXPECT_TRUE(near(dpo.metrics, metrics));
  EXPECT_TRUE(near(dpo.weights, weights));
}

TEST_P(Conformance, ABadLogitIsNeverHiddenFromTheLoss) {
  for (const double bad : {NAN, INFINITY}) {
    Matrix logits(Shape(1, 40));
    logits(0, 17) = bad;
    const Tensor losses = blank(1, kF32);
    run(op::CrossEntropy{put(logits).tensor, 40, put_ids({3}), put(Matrix(1, 1), kF32).tensor,
                         losses});
    EXPECT_FALSE(std::isfinite(get(losses)(0)));
  }
}

}  // namespace
}  // namespace megalith
