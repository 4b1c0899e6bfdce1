// In place of cuBLASLt and cuDNN: a column-major product and a strided attention that know nothing
// of our tensors, and go only by the layouts that those libraries would be given.
#include "backend/cuda/libraries.h"

#include <atomic>
#include <map>
#include <vector>

#include "controls.h"

namespace megalith::cuda {
namespace {

using emulation::controls;

double read(const void* data, DType type, int64_t index) {
  if (type == DType::kF32) return static_cast<const float*>(data)[index];
  return (type == DType::kBF16 ? from_bf16 : from_f16)(static_cast<const uint16_t*>(data)[index]);
}

void write(void* data, DType type, int64_t index, double value) {
  if (type == DType::kF32) {
    static_cast<float*>(data)[index] = float(value);
  } else {
    static_cast<uint16_t*>(data)[index] = (type == DType::kBF16 ? to_bf16 : to_f16)(float(value));
  }
}

bool is_aligned(const void* data, uint32_t bytes) {
  return reinterpret_cast<uintptr_t>(data) % bytes == 0;
}

class ColumnMajorProduct final : public GemmLibrary {
  // The vectors of op(matrix) that run along the depth, one after another.
  static std::vector<double> along_depth(const void* data, const ColumnMajor& m,
                                         bool depth_is_rows) {
    MEGALITH_CHECK(m.leading >= m.rows && is_aligned(data, m.alignment));
    std::vector<double> values(m.rows * m.columns);
    for (int64_t j = 0; j < m.columns; ++j) {
      for (int64_t i = 0; i < m.rows; ++i) {
        values[depth_is_rows ? j * m.rows + i : i * m.columns + j] =
            read(data, m.type, i + j * m.leading);
      }
    }
    return values;
  }

  void run(const Gemm& gemm, Stream& stream) override {
    if (stream.rehearsing) return;
    const auto& [a, b, d, beta, bias_alignment] = gemm.layout;
    const int64_t depth = a.transposed ? a.rows : a.columns;
    MEGALITH_CHECK(d.rows == (a.transposed ? a.columns : a.rows) && !d.transposed &&
                   a.type == b.type);
    MEGALITH_CHECK(d.columns == (b.transposed ? b.rows : b.columns) &&
                   is_aligned(gemm.d, d.alignment));
    MEGALITH_CHECK(depth == (b.transposed ? b.columns : b.rows));
    const auto left = along_depth(gemm.a, a, a.transposed),
               right = along_depth(gemm.b, b, !b.transposed);
    for (int64_t j = 0; j < d.columns; ++j) {
      for (int64_t i = 0; i < d.rows; ++i) {
        double sum = i + j == 0 ? controls.product_error : 0;
        for (int64_t k = 0; k < depth; ++k) sum += left[i * depth + k] * right[j * depth + k];
        if (beta != 0) sum += beta * read(gemm.d, d.type, i + j * d.leading);
        if (bias_alignment) sum += read(gemm.bias, d.type, i);
        write(gemm.d, d.type, i + j * d.leading, sum);
      }
    }
  }
};

int64_t place(const StridedHeads& heads, int64_t sequence, int64_t head, int64_t token) {
  return sequence * heads.strides[0] + head * heads.strides[1] + token * heads.strides[2];
}

class StridedAttention final : public SdpaLibrary {
  using Sums = std::map<int64_t, double>;  // By element.

  std::optional<std::string> plan(const SdpaLayout& layout, SdpaPass pass) override {
    for (const StridedHeads& heads : {layout.queries, layout.keys, layout.out}) {
      MEGALITH_CHECK(heads.strides[3] == 1 && heads.sizes[3] % 8 == 0 && size_of(layout.type) == 2);
    }
    if (pass == SdpaPass::kForward) return std::nullopt;
    if (!controls.cudnn_has_backward || layout.queries.sizes[3] > 128) return "no backward engine";
    if (!controls.cudnn_is_repeatable && pass == SdpaPass::kRepeatableBackward)
      return "no such engine";
    return std::nullopt;
  }

  void run(const Sdpa& sdpa, SdpaPass pass, Stream& stream) override {
    if (stream.rehearsing) return;
    ++std::atomic_ref(controls.fused_attention_calls);
    for (const void* data :
         {sdpa.queries, sdpa.keys, sdpa.values, sdpa.out, sdpa.d_keys, sdpa.d_values}) {
      MEGALITH_CHECK(is_aligned(data, 16));
    }
    Sums d_keys, d_values;
    const auto [sequences, heads, length, size] = sdpa.layout.queries.sizes;
    for (int64_t i = 0; i < sequences * heads * length; ++i) {
      query(sdpa, pass, {i / length / heads, i / length % heads, i % length}, d_keys, d_values);
    }
    for (const auto& [index, sum] : d_keys) write(sdpa.d_keys, sdpa.layout.type, index, sum);
    for (const auto& [index, sum] : d_values) write(sdpa.d_values, sdpa.layout.type, index, sum);
  }

  static void query(const Sdpa& x, SdpaPass pass, std::array<int64_t, 3> where, Sums& d_keys,
                    Sums& d_values) {
    const SdpaLayout& l = x.layout;
    const int64_t b = where[0], h = where[1], t = where[2], size = l.queries.sizes[3];
    const int64_t q = place(l.queries, b, h, t), o = place(l.out, b, h, t),
                  stat = place(l.log_sums, b, h, t);
    const int64_t first = l.window > 0 ? std::max<int64_t>(0, t - l.window + 1) : 0;
    const auto key = [&](int64_t s) {
      return place(l.keys, b, h / (l.queries.sizes[1] / l.keys.sizes[1]), s);
    };
    const auto dot = [&](const void* u, int64_t i, const void* v, int64_t j) {
      double sum = 0;
      for (int64_t c = 0; c < size; ++c) sum += read(u, l.type, i + c) * read(v, l.type, j + c);
      return sum;
    };
    const auto odds = [&](int64_t s) {
      return std::exp(l.scale * dot(x.queries, q, x.keys, key(s)));
    };
    if (pass == SdpaPass::kForward) {
      double total = 0;
      for (int64_t s = first; s <= t; ++s) total += odds(s);
      write(x.log_sums, DType::kF32, stat, std::log(total));
    }

    const bool forward = pass == SdpaPass::kForward;
    const double mean = forward ? 0 : dot(x.d_out, o, x.out, o);
    std::vector<double> sums(size);
    for (int64_t s = first; s <= t; ++s) {
      const bool dropped =
          uniform(draw({uint32_t(x.seed), uint32_t(x.seed >> 32)}, s, stat, 0)[0]) < l.dropout;
      const double kept = dropped ? 0 : 1 / (1.0 - l.dropout),
                   p = odds(s) / std::exp(read(x.log_sums, DType::kF32, stat));
      const double d_score =
          forward ? 0 : l.scale * p * (kept * dot(x.d_out, o, x.values, key(s)) - mean);
      for (int64_t c = 0; c < size; ++c) {
        sums[c] += forward ? p * kept * read(x.values, l.type, key(s) + c)
                           : d_score * read(x.keys, l.type, key(s) + c);
        if (forward) continue;
        d_keys[key(s) + c] += d_score * read(x.queries, l.type, q + c);
        d_values[key(s) + c] += p * kept * read(x.d_out, l.type, o + c);
      }
    }
    for (int64_t c = 0; c < size; ++c)
      write(forward ? x.out : x.d_queries, l.type, (forward ? o : q) + c, sums[c]);
  }
};

}  // namespace

std::unique_ptr<GemmLibrary> open_cublaslt() { return std::make_unique<ColumnMajorProduct>(); }
std::unique_ptr<SdpaLibrary> open_cudnn() { return std::make_unique<StridedAttention>(); }
std::string library_versions() { return "reference libraries"; }

}  // namespace megalith::cuda
