#include "cuda/attention/sm90.cuh"

namespace trine::cuda {

template void launch_sm90_prefill<KeyType::kBF16>(const Gpu&, const AttentionArguments&);

}  // namespace trine::cuda
