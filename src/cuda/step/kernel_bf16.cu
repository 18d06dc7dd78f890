#include "cuda/step/kernel.cuh"

namespace trine::cuda {

template StepKernel step_kernel<Operand::kBF16>(int);

}  // namespace trine::cuda
