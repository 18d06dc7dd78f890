#include "cuda/runtime/blas.h"

#include <cublasLt.h>

#include <algorithm>
#include <cstdint>

#include "core/fail.h"
#include "cuda/runtime/library.h"

namespace trine::cuda {
namespace {

struct Functions {
  SharedLibrary library = SharedLibrary::of_toolkit("cublasLt", "a dense layer on the GPU");
  TRINE_IMPORT(cublasLtCreate);
  TRINE_IMPORT(cublasLtDestroy);
  TRINE_IMPORT(cublasLtGetStatusString);
  TRINE_IMPORT(cublasLtMatmul);
  TRINE_IMPORT(cublasLtMatmulAlgoGetHeuristic);
  TRINE_IMPORT(cublasLtMatmulDescInit_internal);
  TRINE_IMPORT(cublasLtMatmulDescSetAttribute);
  TRINE_IMPORT(cublasLtMatmulPreferenceInit_internal);
  TRINE_IMPORT(cublasLtMatmulPreferenceSetAttribute);
  TRINE_IMPORT(cublasLtMatrixLayoutInit_internal);
};

const Functions& lt() {
  static const Functions kFunctions;
  return kFunctions;
}

void check(cublasStatus_t status) {
  if (status != CUBLAS_STATUS_SUCCESS) {
    fail<Error::Kind::kDevice>("dense_linear: cuBLASLt failed: ",
                               lt().cublasLtGetStatusString(status));
  }
}

// cuBLAS is column-major, so it sees each matrix transposed.
cublasLtMatrixLayoutOpaque_t layout_of(const char* name, const Rows& rows) {
  const int64_t stride = rows.count > 1 ? rows.strides[0] : rows.width;
  if (rows.step != 1 || stride < rows.width) {
    fail("dense_linear: on the GPU the rows of ", name, " must be contiguous and in order");
  }
  const cudaDataType type = rows.dtype == DType::kF32   ? CUDA_R_32F
                            : rows.dtype == DType::kF16 ? CUDA_R_16F
                                                        : CUDA_R_16BF;
  cublasLtMatrixLayoutOpaque_t layout{};
  check(lt().cublasLtMatrixLayoutInit_internal(&layout, sizeof(layout), type, rows.width,
                                               rows.count, stride));
  return layout;
}

uint32_t alignment_of(const Rows& rows) {
  const uintptr_t bits =
      reinterpret_cast<uintptr_t>(rows.data) | (rows.strides[0] * size_of(rows.dtype)) | 256U;
  return static_cast<uint32_t>(bits & (0 - bits));
}

cublasLtMatmulPreferenceOpaque_t preference_for(const DenseLinearParams& params) {
  cublasLtMatmulPreferenceOpaque_t preference{};
  check(lt().cublasLtMatmulPreferenceInit_internal(&preference, sizeof(preference)));
  const auto set = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
    check(lt().cublasLtMatmulPreferenceSetAttribute(&preference, attribute, &value, sizeof(value)));
  };
  // If cuBLASLt chooses split-K, it must keep the partial sums in f32. A fixed order rules it out.
  const bool may_split = params.order == SumOrder::kFree;
  set(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t{may_split ? Blas::kScratchBytes : 0});
  set(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
      uint32_t{may_split ? CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE
                         : CUBLASLT_REDUCTION_SCHEME_NONE});
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment_of(params.weight));
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment_of(params.x));
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment_of(params.out));
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment_of(params.out));
  return preference;
}

}  // namespace

std::string Blas::library_path() { return lt().library.path(); }

void Blas::dense_linear(const Gpu& gpu, const DenseLinearParams& params, std::byte* scratch) {
  const DType dtype = params.weight.dtype;
  if (params.x.dtype != dtype || (params.out.dtype != dtype && params.out.dtype != DType::kF32)) {
    fail<Error::Kind::kType>("dense_linear: on the GPU a weight in ", dtype,
                             " needs x in the same type and out in that or f32, got ",
                             params.x.dtype, " and ", params.out.dtype);
  }
  const std::scoped_lock lock(mutex_);
  if (handle_ == nullptr) {
    cublasLtHandle_t created = nullptr;
    check(lt().cublasLtCreate(&created));
    handle_ = std::shared_ptr<cublasLtContext>(created, released_by(lt().cublasLtDestroy));
  }
  auto* handle = static_cast<cublasLtHandle_t>(handle_.get());

  cublasLtMatmulDescOpaque_t product{};
  check(lt().cublasLtMatmulDescInit_internal(&product, sizeof(product), CUBLAS_COMPUTE_32F,
                                             CUDA_R_32F));
  const int32_t transposed = CUBLAS_OP_T;
  check(lt().cublasLtMatmulDescSetAttribute(&product, CUBLASLT_MATMUL_DESC_TRANSA, &transposed,
                                            sizeof(transposed)));
  auto weight = layout_of("the weight", params.weight);
  auto x = layout_of("x", params.x);
  auto out = layout_of("out", params.out);
  // A fixed order takes the algorithm of a large batch at every size.
  DenseLinearParams typical = params;
  if (params.order != SumOrder::kFree) {
    for (Rows* rows : {&typical.x, &typical.out}) {
      rows->count = 1024;
      rows->strides[0] = std::max(rows->strides[0], rows->width);
    }
  }
  auto typical_x = layout_of("x", typical.x);
  auto typical_out = layout_of("out", typical.out);
  auto preference = preference_for(typical);
  cublasLtMatmulHeuristicResult_t choice{};
  int found = 0;
  check(lt().cublasLtMatmulAlgoGetHeuristic(handle, &product, &weight, &typical_x, &typical_out,
                                            &typical_out, &preference, 1, &choice, &found));
  if (found == 0) check(CUBLAS_STATUS_NOT_SUPPORTED);
  const float one = 1;
  const float zero = 0;
  check(lt().cublasLtMatmul(handle, &product, &one, params.weight.data, &weight, params.x.data, &x,
                            &zero, params.out.data, &out, params.out.data, &out, &choice.algo,
                            scratch, kScratchBytes, gpu.stream));
}

}  // namespace trine::cuda
