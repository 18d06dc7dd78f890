// Warp and block reductions. Their order is fixed, so they are deterministic, and every thread gets
// the result.
#pragma once

#include "cuda/ptx/launch.cuh"

namespace trine::cuda {

inline constexpr unsigned kWholeWarp = 0xFFFFFFFFU;

// The compiler serialises wgmma under any branch that might diverge. This broadcast proves to it
// that a value is warp-uniform.
__device__ __forceinline__ int uniform(int value) { return __shfl_sync(kWholeWarp, value, 0); }

struct Sum {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};

// For floats this ignores NaN, as fmaxf does.
struct Max {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return max(a, b);
  }
};

// Reduces each aligned group of kLanes lanes separately.
template <int kLanes = 32, class T, class Combine>
__device__ __forceinline__ T warp_reduce(T value, Combine combine) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(kWholeWarp, value, distance));
  }
  return value;
}

// kThreads is the size of the block, and must be a power of two.
template <int kThreads, class T, class Combine>
__device__ __forceinline__ T block_reduce(T value, Combine combine) {
  constexpr int kWarps = kThreads / 32;
  __shared__ T partial[kWarps];
  value = warp_reduce(value, combine);
  __syncthreads();  // Wait until every thread has read the result of the previous reduction.
  if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = value;
  __syncthreads();
  return warp_reduce<kWarps>(partial[threadIdx.x % kWarps], combine);
}

// Returns whether this block is the last of `blocks` to arrive at a counter. The last one resets
// the counter to 0, and sees what the others wrote before they arrived if its loads bypass L1.
__device__ __forceinline__ bool is_last_block(unsigned* counter, unsigned blocks) {
  __syncthreads();
  const bool last = threadIdx.x == 0 && ptx::count_up(counter, blocks - 1) == blocks - 1;
  return __syncthreads_or(last) != 0;
}

}  // namespace trine::cuda
