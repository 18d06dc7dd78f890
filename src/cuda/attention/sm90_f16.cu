#include "cuda/attention/sm90.cuh"

namespace trine::cuda {

template void launch_sm90_prefill<KeyType::kF16>(const Gpu&, const AttentionArguments&);

}  // namespace trine::cuda
