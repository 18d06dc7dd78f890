#include "cuda/attention/decode.cuh"

namespace trine::cuda {

template void launch_decode<KeyType::kF16>(const Gpu&, const AttentionArguments&);

}  // namespace trine::cuda
