#include "cuda/attention/sm80.cuh"

namespace trine::cuda {

template void launch_sm80_prefill<KeyType::kBF16>(const Gpu&, const AttentionArguments&);

}  // namespace trine::cuda
