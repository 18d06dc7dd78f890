// TMA copies of plain ranges of bytes, which need no tensor map. Addresses and sizes are multiples
// of 16 bytes. They need sm_90, and are for data that is read only once, which L2 should evict
// first.
#pragma once

#include <cstdint>

#include "cuda/ptx/copy.cuh"

namespace trine::cuda::ptx {

// Copies to shared memory, and completes on an mbarrier.
__device__ inline void copy_range(uint32_t to, const void* from, int bytes, uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], "
      "[%1], %2, [%3], %4;" ::"r"(to),
      "l"(from), "r"(bytes), "r"(barrier), "l"(evict_first())
      : "memory");
}

// Prefetches into L2.
__device__ inline void prefetch_range(const void* from, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(from),
               "r"(bytes), "l"(evict_first()));
}

}  // namespace trine::cuda::ptx
