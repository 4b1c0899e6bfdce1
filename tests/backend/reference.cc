#include "backend/reference.h"

#include <cmath>

namespace megalith::reference {

Matrix operator+(Matrix a, const Matrix& b) {
  for (size_t i = 0; i < a.values.size(); ++i) a.values[i] += b.values[i % b.values.size()];
  return a;
}

Matrix transposed(const Matrix& a) {
  Matrix t(Shape(a.columns(), a.rows()));
  for (int64_t i = 0; i < a.rows(); ++i) {
    for (int64_t j = 0; j < a.columns(); ++j) t(j, i) = a(i, j);
  }
  return t;
}

Matrix product(const Matrix& a, const Matrix& b) {
  Matrix c(Shape(a.rows(), b.columns()));
  for (int64_t i = 0; i < a.rows(); ++i) {
    for (int64_t k = 0; k < a.columns(); ++k) {
      const double left = a(i, k), *right = &b.values[k * b.columns()];
      double* out = &c(i);
      for (int64_t j = 0, n = b.columns(); j < n; ++j) out[j] += left * right[j];
    }
  }
  return c;
}

Matrix column_sums(const Matrix& a) {
  Matrix sums(a.columns());
  for (int64_t i = 0; i < a.rows(); ++i) {
    for (int64_t j = 0; j < a.columns(); ++j) sums(j) += a(i, j);
  }
  return sums;
}

Matrix rounded(Matrix a, DType type) {
  for (double& value : a.values) {
    const auto single = float(value);
    value = type == DType::kBF16  ? from_bf16(to_bf16(single))
            : type == DType::kF16 ? from_f16(to_f16(single))
                                  : single;
  }
  return a;
}

Matrix columns_of(const Matrix& a, int64_t first, int64_t count) {
  Matrix part(Shape(a.rows(), count));
  for (int64_t i = 0; i < a.rows(); ++i) {
    for (int64_t j = 0; j < count; ++j) part(i, j) = a(i, first + j);
  }
  return part;
}

double dropout_factor(const Dropout& dropout, int64_t row, int64_t column, int64_t head) {
  if (!dropout) return 1;
  const uint32_t word = draw(dropout.key, dropout.first_block + column / 8,
                             dropout.first_token + row, head)[column % 8 / 2];
  const uint32_t number = column % 2 ? word >> 16 : word & 0xFFFF;
  return number < dropout.threshold() ? 0 : dropout.scale();
}

Matrix dropped(Matrix a, const Dropout& dropout) {
  for (int64_t i = 0; i < a.rows(); ++i) {
    for (int64_t j = 0; j < a.columns(); ++j) a(i, j) *= dropout_factor(dropout, i, j);
  }
  return a;
}

NormResult norm(NormKind kind, double epsilon, const Matrix& x, const Matrix& gain,
                const Matrix& dy) {
  NormResult r{Matrix(x.shape), Matrix(x.shape), Matrix(gain.shape)};
  const int64_t width = x.columns();
  const double centring = kind == NormKind::kLayer ? 1.0 / double(width) : 0;
  for (int64_t t = 0; t < x.rows(); ++t) {
    double mean = 0, variance = epsilon, d_mean = 0, d_variance = 0;
    for (int64_t j = 0; j < width; ++j) mean += x(t, j) * centring;
    for (int64_t j = 0; j < width; ++j) variance += std::pow(x(t, j) - mean, 2) / double(width);
    const double std_dev = std::sqrt(variance);
    for (int64_t j = 0; j < width; ++j) {
      const double normalised = (x(t, j) - mean) / std_dev, d_normalised = dy(t, j) * gain(j);
      r.y(t, j) = normalised * gain(j);
      r.d_gain(j) += normalised * dy(t, j);
      d_mean -= d_normalised / std_dev;
      d_variance -= d_normalised * normalised / (2 * variance);
    }
    for (int64_t j = 0; j < width; ++j) {
      r.dx(t, j) = dy(t, j) * gain(j) / std_dev + d_mean * centring +
                   d_variance * 2 * (x(t, j) - mean) / double(width);
    }
  }
  return r;
}

static double activation(ActivationKind kind, double x) {
  if (kind == ActivationKind::kSwiglu) return x / (1 + std::exp(-x));
  if (kind == ActivationKind::kGeluErf) return x * (1 + std::erf(x / std::sqrt(2))) / 2;
  return x * (1 + std::tanh(std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x))) / 2;
}

ActivationResult activation(ActivationKind kind, const Matrix& x, const Matrix& dy) {
  const bool gated = is_gated(kind);
  const int64_t width = dy.columns();
  ActivationResult result{Matrix(dy.shape), Matrix(x.shape)};
  for (int64_t t = 0; t < x.rows(); ++t) {
    for (int64_t j = 0; j < width; ++j) {
      const auto f = [&](double step) { return activation(kind, x(t, j) + step); };
      const double up = gated ? x(t, width + j) : 1;
      result.y(t, j) = f(0) * up;
      result.dx(t, j) = dy(t, j) * up * (f(1e-4) - f(-1e-4)) / 2e-4;
      if (gated) result.dx(t, width + j) = dy(t, j) * f(0);
    }
  }
  return result;
}

LossResult cross_entropy(const Matrix& logits, int64_t vocab, const std::vector<int32_t>& labels,
                         const Matrix& weights, double loss_scale) {
  LossResult r{Matrix(logits.rows()), Matrix(logits.shape)};
  for (int64_t t = 0; t < logits.rows(); ++t) {
    double total = 0;
    for (int64_t j = 0; j < vocab; ++j) total += std::exp(logits(t, j));
    r.losses(t) = weights(t) * (std::log(total) - logits(t, labels[t]));
    for (int64_t j = 0; j < vocab; ++j) {
      r.d_logits(t, j) =
          loss_scale * weights(t) * (std::exp(logits(t, j)) / total - (j == labels[t]));
    }
  }
  return r;
}

AttentionResult attention(const op::Attention& op, const Matrix& qkv,
                          const std::vector<int32_t>& first_key, const Matrix& d_out,
                          const Matrix* key_bias) {
  const Heads heads = op.heads;
  const int64_t length = op.attention_mask.sequence_length, window = op.attention_mask.window;
  const double scale = 1 / std::sqrt(heads.size);
  AttentionResult r{Matrix(d_out.shape), Matrix(Shape(qkv.rows() / length * heads.query, length)),
                    Matrix(qkv.shape), Matrix(Shape(qkv.rows(), heads.kv))};
  std::vector<double> p(length), d_p(length), slope(length, 1);
  for (int64_t row = 0; row < qkv.rows(); ++row) {
    const int64_t t = row % length, start = row - t;
    int64_t first = first_key.empty() ? 0 : first_key[row];
    if (window > 0) first = std::max(first, t - window + 1);
    for (int64_t head = 0; head < heads.query; ++head) {
      const int64_t q = head * heads.size,
                    k = heads.query_width() + head / heads.group() * heads.size;
      const int64_t v = k + heads.kv_width();
      double total = 0, along = 0;
      for (int64_t s = first; s <= t; ++s) {
        double score = 0;
        for (int64_t c = 0; c < heads.size; ++c) score += qkv(row, q + c) * qkv(start + s, k + c);
        score *= scale;
        if (op.soft_cap > 0) {
          slope[s] = std::pow(std::cosh(score / op.soft_cap), -2);
          score = op.soft_cap * std::tanh(score / op.soft_cap);
        }
        if (key_bias && s < t) score += (*key_bias)(start + s, head / heads.group());
        total += p[s] = std::exp(score);
      }
      r.log_sums(row / length * heads.query + head, t) = std::log(total);
      for (int64_t s = first; s <= t; ++s) {
        const double kept = dropout_factor(op.dropout, row, s, op.dropout.first_head + head);
        p[s] /= total;
        d_p[s] = 0;
        for (int64_t c = 0; c < heads.size; ++c) {
          r.out(row, q + c) += p[s] * kept * qkv(start + s, v + c);
          r.d_qkv(start + s, v + c) += p[s] * kept * d_out(row, q + c);
          d_p[s] += kept * d_out(row, q + c) * qkv(start + s, v + c);
        }
        along += p[s] * d_p[s];
      }
      for (int64_t s = first; s <= t; ++s) {
        const double d_score = p[s] * (d_p[s] - along) * scale * slope[s];
        if (s < t) r.d_key_bias(start + s, head / heads.group()) += d_score / scale;
        for (int64_t c = 0; c < heads.size; ++c) {
          r.d_qkv(row, q + c) += d_score * qkv(start + s, k + c);
          r.d_qkv(start + s, k + c) += d_score * qkv(row, q + c);
        }
      }
    }
  }
  return r;
}

Matrix merged_attention(Heads heads, Dmc dmc, const Matrix& qkv) {
  const int64_t size = heads.size, last = size - 1, group = heads.group();
  Matrix out(Shape{qkv.rows(), heads.query_width()});
  for (int64_t head = 0; head < heads.kv; ++head) {
    const int64_t key = heads.query_width() + head * size, value = key + heads.kv_width();
    Matrix keys(Shape(qkv.rows(), size)), values = keys, weights(qkv.rows());
    for (int64_t t = 0, entry = -1, first = 0; t < qkv.rows(); ++t) {
      if (t == 0 || qkv(t, key + last) <= dmc.offset) ++entry, first = t;
      double logit = dmc.offset, total = 0;
      for (int64_t h = 0; h < group; ++h)
        logit += qkv(t, (head * group + h) * size + last) / double(group);
      weights(t) = 1 / (1 + std::exp(-logit)) + 0.0078125;

      if (dmc.window > 0) first = std::max(first, t - dmc.window + 1);
      for (int64_t s = first; s <= t; ++s) total += weights(s);
      for (int64_t c = 0; c < size; ++c) {
        keys(entry, c) = values(entry, c) = 0;
        for (int64_t s = first; s <= t; ++s) {
          keys(entry, c) += weights(s) / total * qkv(s, key + c);
          values(entry, c) += weights(s) / total * qkv(s, value + c);
        }
      }

      for (int64_t at = head * group * size; at < (head + 1) * group * size; at += size) {
        total = 0;
        for (int64_t e = 0; e <= entry; ++e) {
          double score = 0;
          for (int64_t c = 0; c < last; ++c) score += qkv(t, at + c) * keys(e, c);
          const double odds = std::exp(score / std::sqrt(size));
          total += odds;
          for (int64_t c = 0; c < size; ++c) out(t, at + c) += odds * values(e, c);
        }
        for (int64_t c = 0; c < size; ++c) out(t, at + c) /= total;
      }
    }
  }
  return out;
}

}  // namespace megalith::reference
