#include "cuda/linear/stream_kernel.cuh"

namespace trine::cuda {

template void launch_stream_linear<true>(const Gpu&, const LinearArguments&);

}  // namespace trine::cuda
