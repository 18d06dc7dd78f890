#include "cuda/attention_backward/sm80.cuh"

namespace trine::cuda::backward {

template void launch_sm80<KeyType::kBF16>(const Gpu&, const Arguments&);

}  // namespace trine::cuda::backward
