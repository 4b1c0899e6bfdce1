#include <cublasLt.h>
#include <cudnn.h>

#include <map>

#include "backend/cuda/libraries.h"

namespace megalith::cuda {
namespace {

constexpr uint64_t kWorkspaceBytes = 32 << 20;  // What NVIDIA advises for Hopper and later.

void check(cublasStatus_t status, const char* doing) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  throw Error(Status::kFailed, status == CUBLAS_STATUS_ALLOC_FAILED ? cause::kGpuOom : cause::kNone,
              fmt::format("cuBLASLt failed while {}: {}; CUBLASLT_LOG_LEVEL=1 says more", doing,
                          cublasLtGetStatusString(status)));
}

template <typename Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, cublasStatus_t (*)(Handle)>;

template <typename Handle, typename... Parameters, typename... Arguments>
Owned<Handle> create(cublasStatus_t (*make)(Handle*, Parameters...),
                     cublasStatus_t (*destroy)(Handle), Arguments... arguments) {
  Handle handle = nullptr;
  check(make(&handle, arguments...), "making a handle");
  return {handle, destroy};
}

Owned<cublasLtMatrixLayout_t> describe(const ColumnMajor& matrix) {
  const cudaDataType type = matrix.type == DType::kBF16  ? CUDA_R_16BF
                            : matrix.type == DType::kF16 ? CUDA_R_16F
                                                         : CUDA_R_32F;
  return create(cublasLtMatrixLayoutCreate, cublasLtMatrixLayoutDestroy, type, matrix.rows,
                matrix.columns, matrix.leading);
}

// An attribute's size is its value's, so each value below has exactly the type that the header
// names.
class Plan {
 public:
  Plan(cublasLtHandle_t library, const GemmLayout& layout)
      // CUBLAS_COMPUTE_32F sums in fp32, and never rounds fp32 inputs to TF32.
      : operation_(create(cublasLtMatmulDescCreate, cublasLtMatmulDescDestroy, CUBLAS_COMPUTE_32F,
                          CUDA_R_32F)),
        a_(describe(layout.a)),
        b_(describe(layout.b)),
        d_(describe(layout.d)) {
    set(CUBLASLT_MATMUL_DESC_TRANSA, int32_t{layout.a.transposed ? CUBLAS_OP_T : CUBLAS_OP_N});
    set(CUBLASLT_MATMUL_DESC_TRANSB, int32_t{layout.b.transposed ? CUBLAS_OP_T : CUBLAS_OP_N});
    if (layout.bias_alignment) {
      set(CUBLASLT_MATMUL_DESC_EPILOGUE, uint32_t{CUBLASLT_EPILOGUE_BIAS});
      // The heuristic reads this pointer for its alignment alone. The bias has d's type by default.
      set(CUBLASLT_MATMUL_DESC_BIAS_POINTER,
          reinterpret_cast<const void*>(uintptr_t{layout.bias_alignment}));
    }

    const auto preference = create(cublasLtMatmulPreferenceCreate, cublasLtMatmulPreferenceDestroy);
    const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
      check(cublasLtMatmulPreferenceSetAttribute(preference.get(), attribute, &value, sizeof value),
            "setting a preference");
    };
    prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, kWorkspaceBytes);
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, layout.a.alignment);
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, layout.b.alignment);
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, layout.d.alignment);
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, layout.d.alignment);
    // The other schemes keep a split product's partial sums in the output's type.
    prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
           uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});

    // The first suggestion, not the fastest by trial: timing would change the bits between runs.
    int found = 0;
    const cublasStatus_t status =
        cublasLtMatmulAlgoGetHeuristic(library, operation_.get(), a_.get(), b_.get(), d_.get(),
                                       d_.get(), preference.get(), 1, &choice_, &found);
    if (status == CUBLAS_STATUS_NOT_SUPPORTED || (status == CUBLAS_STATUS_SUCCESS && found == 0)) {
      refuse(
          "cuBLASLt has no kernel for a {} product into {} [{}, {}]; make the model's sizes "
          "multiples of 8",
          name_of(layout.a.type), name_of(layout.d.type), layout.d.columns, layout.d.rows);
    }
    check(status, "choosing a kernel");
  }

  void run(cublasLtHandle_t library, const Gemm& gemm, Stream& stream) {
    void* workspace = stream.scratch(kWorkspaceBytes);
    if (stream.rehearsing) return;
    if (gemm.layout.bias_alignment) set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, gemm.bias);
    const float alpha = 1;
    check(cublasLtMatmul(library, operation_.get(), &alpha, gemm.a, a_.get(), gemm.b, b_.get(),
                         &gemm.layout.beta, gemm.d, d_.get(), gemm.d, d_.get(), &choice_.algo,
                         workspace, kWorkspaceBytes, stream.handle()),
          "multiplying");
  }

 private:
  void set(cublasLtMatmulDescAttributes_t attribute, auto value) {
    check(cublasLtMatmulDescSetAttribute(operation_.get(), attribute, &value, sizeof value),
          "describing a product");
  }

  Owned<cublasLtMatmulDesc_t> operation_;
  Owned<cublasLtMatrixLayout_t> a_, b_, d_;
  cublasLtMatmulHeuristicResult_t choice_{};
};

class CublasLt final : public GemmLibrary {
 public:
  void run(const Gemm& gemm, Stream& stream) override {
    Plan& plan = plans_.try_emplace(gemm.layout, library_.get(), gemm.layout).first->second;
    plan.run(library_.get(), gemm, stream);
  }

 private:
  Owned<cublasLtHandle_t> library_ = create(cublasLtCreate, cublasLtDestroy);
  std::map<GemmLayout, Plan> plans_;
};

}  // namespace

std::unique_ptr<GemmLibrary> open_cublaslt() { return std::make_unique<CublasLt>(); }

std::string library_versions() {
  const auto dotted = [](size_t n) {
    return fmt::format("{}.{}.{}", n / 10000, n / 100 % 100, n % 100);
  };
  return fmt::format("cuBLASLt {}, cuDNN {}", dotted(cublasLtGetVersion()),
                     dotted(cudnnGetVersion()));
}

}  // namespace megalith::cuda
