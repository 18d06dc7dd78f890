#pragma once

#include "cuda/device/reduce.cuh"

namespace trine::cuda {

// The sum of `value` over the warp's lanes before this one.
__device__ __forceinline__ int sum_before(int value) {
  int sum = value;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int earlier = __shfl_up_sync(kWholeWarp, sum, distance);
    if (threadIdx.x % 32 >= distance) sum += earlier;
  }
  return sum - value;
}

// A lane's share of `count` items, when a warp divides them into consecutive ranges.
struct LaneRange {
  __device__ explicit LaneRange(int count)
      : begin(min(static_cast<int>(threadIdx.x % 32) * ceil_div(count, 32), count)),
        end(min(begin + ceil_div(count, 32), count)) {}

  int begin;
  int end;
};

}  // namespace trine::cuda
