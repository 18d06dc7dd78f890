// Reads a step's tokens back with a kernel that writes to pinned host memory. A copy engine would
// hold up the next step for about 11 us on an H100, and the kernel does so for 2.
#include "cuda/runtime/replay.h"

namespace trine::cuda {
namespace {

constexpr int kThreads = 256;

struct Arguments {
  const uint32_t* from;
  uint32_t* to;
  size_t words;
};

__global__ void __launch_bounds__(kThreads) read_back(const Arguments arguments) {
  for (size_t at = threadIdx.x; at < arguments.words; at += kThreads) {
    arguments.to[at] = arguments.from[at];
  }
}

}  // namespace

void copy_to_pinned(cudaStream_t stream, void* to, const void* from, size_t bytes) {
  launch(Gpu{.facts = {}, .stream = stream}, read_back, {.blocks = 1, .threads = kThreads},
         Arguments{static_cast<const uint32_t*>(from), static_cast<uint32_t*>(to),
                   bytes / sizeof(uint32_t)});
}

}  // namespace trine::cuda
