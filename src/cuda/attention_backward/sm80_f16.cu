#include "cuda/attention_backward/sm80.cuh"

namespace trine::cuda::backward {

template void launch_sm80<KeyType::kF16>(const Gpu&, const Arguments&);

}  // namespace trine::cuda::backward
