#include <cublasLt.h>
#include <cudnn.h>

#include <map>

#include "backend/cuda/attention/sdpa_library.h"

namespace megalith::cuda {
namespace {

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

cudaDataType data_type(DType type) {
  if (is_fp8(type)) return type == DType::kE4M3 ? CUDA_R_8F_E4M3 : CUDA_R_8F_E5M2;
  return type == DType::kBF16 ? CUDA_R_16BF : type == DType::kF16 ? CUDA_R_16F : CUDA_R_32F;
}

int32_t scale_mode(Scaling scaling) {
  return scaling == Scaling::kTensor   ? CUBLASLT_MATMUL_MATRIX_SCALE_SCALAR_32F
         : scaling == Scaling::kVector ? CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F
                                       : CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F;
}

// An attribute's size is its value's, so each value in this file has exactly the type that the
// header names.
Owned<cublasLtMatrixLayout_t> describe(const ColumnMajor& matrix, int32_t batch) {
  auto layout = create(cublasLtMatrixLayoutCreate, cublasLtMatrixLayoutDestroy,
                       data_type(matrix.type), matrix.rows, matrix.columns, matrix.leading);
  const auto set = [&](cublasLtMatrixLayoutAttribute_t attribute, auto value) {
    check(cublasLtMatrixLayoutSetAttribute(layout.get(), attribute, &value, sizeof value),
          "describing a matrix");
  };
  if (batch > 1) {
    set(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, batch);
    set(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, int64_t{matrix.batch_stride});
  }
  return layout;
}

uint32_t epilogue_of(const GemmLayout& layout) {
  const bool biased = layout.bias_alignment != 0;
  switch (layout.epilogue) {
    case Epilogue::kGelu:
      return biased ? CUBLASLT_EPILOGUE_GELU_AUX_BIAS : CUBLASLT_EPILOGUE_GELU_AUX;
    case Epilogue::kGeluBackward:
      return CUBLASLT_EPILOGUE_DGELU;
    case Epilogue::kBiasGradient:
      return CUBLASLT_EPILOGUE_BGRADB;
    default:
      return biased ? CUBLASLT_EPILOGUE_BIAS : CUBLASLT_EPILOGUE_DEFAULT;
  }
}

class Plan {
 public:
  Plan(cublasLtHandle_t library, const GemmLayout& layout)
      // CUBLAS_COMPUTE_32F sums in fp32, and never rounds fp32 inputs to TF32.
      : operation_(create(cublasLtMatmulDescCreate, cublasLtMatmulDescDestroy, CUBLAS_COMPUTE_32F,
                          CUDA_R_32F)),
        a_(describe(layout.a, layout.batch)),
        b_(describe(layout.b, layout.batch)),
        c_(describe(layout.c, layout.batch)),
        d_(describe(layout.d, layout.batch)) {
    set(CUBLASLT_MATMUL_DESC_TRANSA, int32_t{layout.a.transposed ? CUBLAS_OP_T : CUBLAS_OP_N});
    set(CUBLASLT_MATMUL_DESC_TRANSB, int32_t{layout.b.transposed ? CUBLAS_OP_T : CUBLAS_OP_N});
    set(CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue_of(layout));
    // The heuristic reads these pointers for their alignment alone. Both have d's type by default.
    set_pointers(reinterpret_cast<const void*>(uintptr_t{layout.bias_alignment}),
                 reinterpret_cast<const void*>(uintptr_t{layout.aux_alignment}));
    if (layout.aux_alignment) set(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD, int64_t{layout.d.rows});
    if (is_fp8(layout.a.type)) describe_fp8(layout);

    const auto preference = create(cublasLtMatmulPreferenceCreate, cublasLtMatmulPreferenceDestroy);
    const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
      check(cublasLtMatmulPreferenceSetAttribute(preference.get(), attribute, &value, sizeof value),
            "setting a preference");
    };
    prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t{kGemmWorkspaceBytes});
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, layout.a.alignment);
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, layout.b.alignment);
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, layout.c.alignment);
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, layout.d.alignment);
    // The other schemes keep a split product's partial sums in the output's type.
    prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
           uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});

    // The first suggestion, not the fastest by trial: timing would change the bits between runs.
    const cublasStatus_t status =
        cublasLtMatmulAlgoGetHeuristic(library, operation_.get(), a_.get(), b_.get(), c_.get(),
                                       d_.get(), preference.get(), 1, &choice_, &found_);
    // Some versions call an epilogue that they lack for these types an invalid value.
    const bool lacking =
        status == CUBLAS_STATUS_NOT_SUPPORTED ||
        (status == CUBLAS_STATUS_INVALID_VALUE && layout.epilogue != Epilogue::kNone);
    if (lacking) {
      found_ = 0;
    } else {
      check(status, "choosing a kernel");
    }
  }

  bool has_kernel() const { return found_ > 0; }

  void run(cublasLtHandle_t library, const Gemm& gemm, Stream& stream) {
    set_pointers(gemm.bias, gemm.aux);
    if (gemm.a_scales) set_scales(gemm.a_scales, gemm.b_scales);
    check(cublasLtMatmul(library, operation_.get(), &gemm.alpha, gemm.a, a_.get(), gemm.b, b_.get(),
                         &gemm.beta, gemm.c, c_.get(), gemm.d, d_.get(), &choice_.algo,
                         gemm.workspace, kGemmWorkspaceBytes, stream.handle()),
          "multiplying");
  }

 private:
  void set(cublasLtMatmulDescAttributes_t attribute, auto value) {
    check(cublasLtMatmulDescSetAttribute(operation_.get(), attribute, &value, sizeof value),
          "describing a product");
  }
  void set_pointers(const void* bias, const void* aux) {
    if (bias) set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias);
    if (aux) set(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER, aux);
  }
  void set_scales(const void* a, const void* b) {
    set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, a);
    set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, b);
  }
  // The attributes that Transformer Engine sets in cublaslt_gemm.cu, for an output that is not FP8.
  void describe_fp8(const GemmLayout& layout) {
    set(CUBLASLT_MATMUL_DESC_FAST_ACCUM, int8_t(layout.fast_accumulation));
    // The heuristic runs on the host, so it can read only these pointers' alignment.
    const auto* aligned = reinterpret_cast<const void*>(uintptr_t{16});
    set_scales(aligned, aligned);
    set(CUBLASLT_MATMUL_DESC_A_SCALE_MODE, scale_mode(layout.a.scaling));
    set(CUBLASLT_MATMUL_DESC_B_SCALE_MODE, scale_mode(layout.b.scaling));
    if (layout.bias_alignment)
      set(CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE, int32_t{data_type(layout.d.type)});
  }

  Owned<cublasLtMatmulDesc_t> operation_;
  Owned<cublasLtMatrixLayout_t> a_, b_, c_, d_;
  cublasLtMatmulHeuristicResult_t choice_{};
  int found_ = 0;
};

class CublasLt final : public GemmLibrary {
 public:
  bool supports(const GemmLayout& layout) override { return plan(layout).has_kernel(); }

  void run(const Gemm& gemm, Stream& stream) override {
    const GemmLayout& layout = gemm.layout;
    Plan& chosen = plan(layout);
    if (!chosen.has_kernel()) {
      refuse("cuBLASLt has no kernel for a {} product into {} [{}, {}]; {}", name_of(layout.a.type),
             name_of(layout.d.type), layout.d.columns, layout.d.rows,
             is_fp8(layout.a.type) ? "try another --fp8-recipe, or leave --fp8-format out"
                                   : "make the model's sizes multiples of 8");
    }
    if (!stream.preparing) chosen.run(library_.get(), gemm, stream);
  }

 private:
  Plan& plan(const GemmLayout& layout) {
    // Each count of an expert's tokens is another layout. A plan that is made again is the same.
    constexpr size_t kMostPlans = 1 << 14;
    if (plans_.size() == kMostPlans) plans_.clear();
    return plans_.try_emplace(layout, library_.get(), layout).first->second;
  }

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
