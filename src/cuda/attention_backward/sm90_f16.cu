#include "cuda/attention_backward/sm90.cuh"

namespace trine::cuda::backward {

template void launch_sm90<KeyType::kF16>(const Gpu&, const Arguments&);

}  // namespace trine::cuda::backward
