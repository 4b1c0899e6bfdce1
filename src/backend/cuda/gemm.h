// Matmuls through cuBLASLt. Each is described by a plain value, which tests hand to a slow
// reference loop that needs no GPU.
#pragma once

#include <compare>
#include <memory>

#include "backend/cuda/stream.h"
#include "backend/gpu_options.h"

namespace megalith::cuda {

// Returns the alignment of an address in bytes, up to 256. In a batch it must hold for every
// matrix.
uint32_t alignment_of(uintptr_t address);

// A column-major matrix as it is stored, before any transpose.
struct ColumnMajor {
  DType type;
  int64_t rows, columns, leading;
  bool transposed;
  uint32_t alignment;
  int64_t batch_stride = 0;            // Elements from one matrix of a batch to the next.
  Scaling scaling = Scaling::kTensor;  // Of an FP8 matrix.

  auto operator<=>(const ColumnMajor&) const = default;
};

// `aux` is dense, with d's shape and type. GELU is its tanh form.
enum class Epilogue {
  kNone,
  kGelu,          // aux = the result, and d = gelu(aux).
  kGeluBackward,  // d = the result ∘ gelu'(aux). There is no bias.
  kBiasGradient,  // `bias` is an output: the sum of each column of op(b), in d's type.
};

// d = alpha · op(a)·op(b) + beta · c, plus a bias with an element for each of d's rows.
struct GemmLayout {
  ColumnMajor a, b, c, d;
  int32_t batch = 1;
  Epilogue epilogue = Epilogue::kNone;
  uint32_t bias_alignment = 0, aux_alignment = 0;  // 0: there is none.
  bool fast_accumulation = false;                  // For FP8.

  auto operator<=>(const GemmLayout&) const = default;
};

struct Gemm {
  GemmLayout layout;
  const void *a, *b, *c;  // c may be d.
  void* d;
  void* workspace;  // kGemmWorkspaceBytes, aligned to 256.
  float alpha = 1, beta = 0;
  void *bias = nullptr, *aux = nullptr;
  const void *a_scales = nullptr, *b_scales = nullptr;  // For FP8, aligned to 16.
};

// The interface to cuBLASLt, which tests can replace.
class GemmLibrary {
 public:
  virtual ~GemmLibrary() = default;
  // Whether it has a kernel. run() refuses a product for which it has none.
  virtual bool supports(const GemmLayout& layout) = 0;
  virtual void run(const Gemm& gemm, Stream& stream) = 0;
};

std::unique_ptr<GemmLibrary> open_cublaslt();

// Runs a matmul. Its epilogue is fused if cuBLASLt supports it, and otherwise runs as our own
// kernel.
void multiply(const op::MatMul& op, GemmLibrary& library, Stream& stream);

}  // namespace megalith::cuda
