#include "cuda/step/kernel.cuh"

namespace trine::cuda {

template StepKernel step_kernel<Operand::kInt8>(int);

}  // namespace trine::cuda
