#include "cuda/launches.h"
#include "cuda/ternary/arguments.cuh"

namespace trine::cuda {

void ternary_linear(const Gpu& gpu, const TernaryLinearParams& params, std::byte* scratch) {
  const TernaryArguments arguments{params, plan_ternary_linear(params, gpu.facts),
                                   reinterpret_cast<uint4*>(scratch),
                                   reinterpret_cast<float*>(scratch + activation_bytes(params))};
  launch_prepare(gpu, arguments);
  launch_sm80_ternary(gpu, arguments);
}

}  // namespace trine::cuda
