#include "cuda/linear/sm90.cuh"

namespace trine::cuda {

template void launch_sm90_linear<Operand::kF16>(const Gpu&, const LinearArguments&);

}  // namespace trine::cuda
