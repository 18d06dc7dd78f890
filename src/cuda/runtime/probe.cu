#include "cuda/runtime/gpu.h"

namespace trine::cuda {
namespace {

__global__ void probe() {}

}  // namespace

bool runs_sm90_code() {
  cudaFuncAttributes attributes{};
  check_cuda(cudaFuncGetAttributes(&attributes, probe), "loading trine's kernels");
  return attributes.ptxVersion == 90;
}

}  // namespace trine::cuda
