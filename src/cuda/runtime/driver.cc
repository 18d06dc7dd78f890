#include "cuda/runtime/driver.h"

#include "core/fail.h"
#include "cuda/runtime/gpu.h"

namespace trine::cuda {

const Driver& Driver::get() {
  static const Driver kDriver;
  CUcontext context = nullptr;
  kDriver.cuCtxGetCurrent(&context);
  if (context == nullptr) {
    int device = 0;
    check_cuda(cudaGetDevice(&device), "finding the current device");
    check_cuda(cudaSetDevice(device), "selecting a device");
  }
  return kDriver;
}

void Driver::check(CUresult status, const char* doing) const {
  if (status == CUDA_SUCCESS) return;
  const char* text = "an unknown error";
  cuGetErrorString(status, &text);
  fail<Error::Kind::kDevice>("CUDA failed while ", doing, ": ", text);
}

}  // namespace trine::cuda
