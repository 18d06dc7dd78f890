// The few driver API calls that we need because the CUDA runtime has no equivalent in some of the
// versions that we build with.
#pragma once

#include <cuda.h>

#include "cuda/runtime/library.h"

namespace trine::cuda {

struct Driver {
  // The runtime binds a CUDA context to a thread by itself, but the driver API does not. So this
  // also binds that of the current device, if the calling thread has none.
  static const Driver& get();
  // `doing` completes "CUDA failed while ...".
  void check(CUresult status, const char* doing) const;

  SharedLibrary library = SharedLibrary::of_driver();
  TRINE_IMPORT(cuCtxGetCurrent);
  TRINE_IMPORT(cuGetErrorString);
  TRINE_IMPORT(cuLaunchKernelEx);
  TRINE_IMPORT(cuModuleGetFunction);
  TRINE_IMPORT(cuModuleLoadData);
  TRINE_IMPORT(cuTensorMapEncodeTiled);
};

}  // namespace trine::cuda
