#include "cuda/linear/sm90.cuh"

namespace trine::cuda {

template void launch_sm90_ternary<Operand::kF16>(const Gpu&, const TernaryArguments&);

}  // namespace trine::cuda
