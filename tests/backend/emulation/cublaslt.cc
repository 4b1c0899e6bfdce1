// In place of cuBLASLt: a column-major product that knows nothing of our tensors, and goes only by
// the layouts that the library would be given.
#include <atomic>
#include <cstring>
#include <numbers>
#include <numeric>
#include <vector>

#include "backend/cuda/gemm.h"
#include "controls.h"
#include "elements.h"

namespace megalith::cuda {
namespace {

int64_t element_of(const ColumnMajor& m, int64_t batch, int64_t row, int64_t column) {
  return batch * m.batch_stride + row + column * m.leading;
}

void check_matrix(const void* data, const ColumnMajor& m, int32_t batch) {
  MEGALITH_CHECK(m.leading >= m.rows && emulation::is_aligned(data, m.alignment));
  MEGALITH_CHECK(batch == 1 || m.batch_stride * size_of(m.type) % m.alignment == 0);
}

// The vectors of op(matrix) that run along the depth, one after another.
std::vector<double> along_depth(const void* data, const ColumnMajor& m, int64_t batch,
                                bool depth_is_rows) {
  std::vector<double> values(m.rows * m.columns);
  for (int64_t j = 0; j < m.columns; ++j) {
    for (int64_t i = 0; i < m.rows; ++i) {
      values[depth_is_rows ? j * m.rows + i : i * m.columns + j] =
          emulation::read(data, m.type, element_of(m, batch, i, j));
    }
  }
  return values;
}

// Multiplies the vectors of an FP8 matrix by their scales, which lie as cuBLAS's manual says.
void apply_scales(std::vector<double>& values, const ColumnMajor& m, const void* scales) {
  for (int64_t j = 0; j < m.columns; ++j) {
    for (int64_t k = 0; k < m.rows; ++k) {
      const int64_t index = m.scaling == Scaling::kTensor ? 0
                            : m.scaling == Scaling::kVector
                                ? k / 128 * round_up(m.columns, 4) + j
                                : j / 128 * round_up(ceil_div(m.rows, 128), 4) + k / 128;
      values[j * m.rows + k] *= static_cast<const float*>(scales)[index];
    }
  }
}

// What cuBLASLt asks of FP8, by its manual and by Transformer Engine's checks.
bool has_fp8_kernel(const GemmLayout& layout) {
  const auto& [a, b, c, d, batch, epilogue, bias_alignment, aux_alignment, fast] = layout;
  const int sm = emulation::controls.sm;
  const auto is_aligned = [](const ColumnMajor& m) {
    return m.alignment >= 16 && m.rows * size_of(m.type) % 16 == 0 &&
           m.leading * size_of(m.type) % 16 == 0;
  };
  if (sm < 89 || !is_fp8(a.type) || !is_fp8(b.type) || !is_float(d.type)) return false;
  if (a.type == DType::kE5M2 && b.type == DType::kE5M2) return false;
  if (sm / 10 != 10 && !(a.transposed && !b.transposed)) return false;
  if (!is_aligned(a) || !is_aligned(b) || !is_aligned(c) || !is_aligned(d)) return false;
  if (bias_alignment && (d.type == DType::kF32 || bias_alignment < 16)) return false;
  if (epilogue != Epilogue::kNone) return false;
  if (a.scaling == Scaling::kTensor || b.scaling == Scaling::kTensor) return a.scaling == b.scaling;
  return sm == 90 && !fast && !(a.scaling == Scaling::kBlock && b.scaling == Scaling::kBlock) &&
         d.rows % 8 == 0 && (b.scaling == Scaling::kBlock || d.columns % 8 == 0);
}

double gelu_of(double x) {
  return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
}

class ColumnMajorProduct final : public GemmLibrary {
  bool supports(const GemmLayout& layout) override {
    if (is_fp8(layout.a.type) || is_fp8(layout.b.type)) return has_fp8_kernel(layout);
    return layout.epilogue == Epilogue::kNone || emulation::controls.cublaslt_has_epilogues;
  }

  void run(const Gemm& gemm, Stream& stream) override {
    const auto& [a, b, c, d, batch, epilogue, bias_alignment, aux_alignment, fast] = gemm.layout;
    if (!supports(gemm.layout)) refuse("cuBLASLt has no kernel for this product");
    if (stream.preparing || emulation::counted_instead(1)) return;
    const int64_t depth = a.transposed ? a.rows : a.columns;
    MEGALITH_CHECK(d.rows == (a.transposed ? a.columns : a.rows));
    MEGALITH_CHECK(is_fp8(a.type) ? gemm.a_scales && gemm.b_scales : a.type == b.type);
    MEGALITH_CHECK(emulation::is_aligned(gemm.a_scales, 16) &&
                   emulation::is_aligned(gemm.b_scales, 16));
    MEGALITH_CHECK(d.columns == (b.transposed ? b.rows : b.columns) && !d.transposed);
    MEGALITH_CHECK(depth == (b.transposed ? b.columns : b.rows));
    MEGALITH_CHECK(c.rows == d.rows && c.columns == d.columns && c.type == d.type && !c.transposed);
    MEGALITH_CHECK(!aux_alignment || (d.rows % 8 == 0 && batch == 1));
    MEGALITH_CHECK(epilogue != Epilogue::kBiasGradient || b.transposed);
    check_matrix(gemm.a, a, batch);
    check_matrix(gemm.b, b, batch);
    check_matrix(gemm.c, c, batch);
    check_matrix(gemm.d, d, batch);

    // The library may spoil any of its workspace.
    MEGALITH_CHECK(gemm.workspace && emulation::is_aligned(gemm.workspace, 256));
    std::memset(gemm.workspace, 0xFF, 256);
    std::memset(static_cast<char*>(gemm.workspace) + kGemmWorkspaceBytes - 256, 0xFF, 256);
    ++std::atomic_ref(emulation::controls.products);
    if (epilogue != Epilogue::kNone) ++std::atomic_ref(emulation::controls.fused_epilogue_calls);
    for (int64_t index = 0; index < batch; ++index) multiply_one(gemm, index, depth);
  }

  static void multiply_one(const Gemm& gemm, int64_t index, int64_t depth) {
    using emulation::read, emulation::write;
    const auto& [a, b, c, d, batch, epilogue, bias_alignment, aux_alignment, fast] = gemm.layout;
    auto left = along_depth(gemm.a, a, index, a.transposed),
         right = along_depth(gemm.b, b, index, !b.transposed);
    if (is_fp8(a.type)) {
      apply_scales(left, a, gemm.a_scales);
      apply_scales(right, b, gemm.b_scales);
    }
    for (int64_t j = 0; j < d.columns; ++j) {
      const double* column = right.data() + j * depth;
      for (int64_t i = 0; i < d.rows; ++i) {
        const double* row = left.data() + i * depth;
        double sum = i + j == 0 ? emulation::controls.product_error : 0;
        for (int64_t k = 0; k < depth; ++k) sum += row[k] * column[k];
        sum *= gemm.alpha;
        if (gemm.beta != 0) sum += gemm.beta * read(gemm.c, c.type, element_of(c, index, i, j));
        if (bias_alignment && epilogue != Epilogue::kBiasGradient)
          sum += read(gemm.bias, d.type, i);
        if (epilogue == Epilogue::kGelu) {
          write(gemm.aux, d.type, i + j * d.rows, sum);
          sum = gelu_of(sum);
        } else if (epilogue == Epilogue::kGeluBackward) {
          constexpr double kStep = 1e-5;
          const double x = read(gemm.aux, d.type, i + j * d.rows);
          sum *= (gelu_of(x + kStep) - gelu_of(x - kStep)) / (2 * kStep);
        }
        write(gemm.d, d.type, element_of(d, index, i, j), sum);
      }
      if (epilogue == Epilogue::kBiasGradient)
        write(gemm.bias, d.type, j, std::accumulate(column, column + depth, 0.0));
    }
  }
};

}  // namespace

std::unique_ptr<GemmLibrary> open_cublaslt() { return std::make_unique<ColumnMajorProduct>(); }

}  // namespace megalith::cuda
