#include "cuda/attention/sm80.cuh"

namespace trine::cuda {

template void launch_sm80_prefill<KeyType::kFp8>(const Gpu&, const AttentionArguments&);

}  // namespace trine::cuda
