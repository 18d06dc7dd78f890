// Routing, before the grouped products of a mixture of experts, and mixing, after them.
//
// To route, each warp chooses one token's experts. The last block to finish then sorts all the
// choices with a counting sort in shared memory. Atomics decide the order within a group, which
// may differ between runs. No result does, since a row's product does not depend on its place.
#include "cuda/device/floats.cuh"
#include "cuda/experts/launches.h"
#include "cuda/experts/scan.cuh"

namespace trine::cuda {
namespace {

constexpr int kRouteWarps = 16;
constexpr int kMixThreads = 256;

struct RouteArguments {
  RouteParams params;
  unsigned* counter;
};

// Leaves the chosen experts in params.rows.
__device__ void choose(const RouteParams& params, int token) {
  const int lane = threadIdx.x % 32;
  const float* logits = params.logits + int64_t{token} * params.experts;
  float* shares = params.shares + token * params.chosen;
  uint64_t previous = UINT64_MAX;
  float peak = 0;
  float total = 0;
  for (int choice = 0; choice < params.chosen; ++choice) {
    uint64_t best = 0;
#pragma unroll 4
    for (int expert = lane; expert < params.experts; expert += 32) {
      const uint64_t rank = params.rank_of(token, expert);
      if ((choice == 0 || rank < previous) && rank > best) best = rank;
    }
    const auto high = static_cast<unsigned>(best >> 32U);
    const unsigned highest = __reduce_max_sync(kWholeWarp, high);
    previous = uint64_t{highest} << 32U |
               __reduce_max_sync(kWholeWarp, high == highest ? static_cast<unsigned>(best) : 0);
    const int expert = RouteParams::expert_of(previous);
    if (choice == 0) peak = logits[expert];
    const float share = expf(logits[expert] - peak);
    total += share;
    if (lane == choice % 32) {
      params.rows[token * params.chosen + choice] = expert;
      shares[choice] = share;
    }
  }
  if (!params.normalised) {
    total = 0;
    for (int expert = lane; expert < params.experts; expert += 32) {
      total += expf(logits[expert] - peak);
    }
    total = warp_reduce(total, Sum());
  }
  for (int choice = lane; choice < params.chosen; choice += 32) shares[choice] /= total;
}

__device__ void sort_choices(const RouteParams& params) {
  // First the size of each group, and then its next free row.
  __shared__ int counts[kMaxRoutedExperts];
  const int choices = params.tokens * params.chosen;
  for (int expert = threadIdx.x; expert < params.experts; expert += blockDim.x) counts[expert] = 0;
  __syncthreads();
#pragma unroll 4
  for (int i = threadIdx.x; i < choices; i += blockDim.x) {
    atomicAdd(&counts[__ldcg(params.rows + i)], 1);
  }
  __syncthreads();
  if (threadIdx.x < 32) {
    const LaneRange experts(params.experts);
    int own = 0;
    for (int expert = experts.begin; expert < experts.end; ++expert) own += counts[expert];
    int start = sum_before(own);
    for (int expert = experts.begin; expert < experts.end; ++expert) {
      const int count = counts[expert];
      params.starts[expert] = counts[expert] = start;
      start += count;
    }
    if (threadIdx.x == 0) params.starts[params.experts] = choices;
  }
  __syncthreads();
  for (int i = threadIdx.x; i < choices; i += blockDim.x) {
    const int row = atomicAdd(&counts[__ldcg(params.rows + i)], 1);
    params.rows[i] = row;
    params.row_tokens[row] = i / params.chosen;
  }
}

__global__ void __launch_bounds__(32 * kRouteWarps)
    route_tokens(const __grid_constant__ RouteArguments arguments) {
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  const int token = blockIdx.x * kRouteWarps + threadIdx.x / 32;
  if (token < arguments.params.tokens) choose(arguments.params, token);
  if (gridDim.x == 1 || is_last_block(arguments.counter, gridDim.x)) sort_choices(arguments.params);
}

// A block takes one token, and each thread a column.
__global__ void __launch_bounds__(kMixThreads)
    mix_results(const __grid_constant__ MixParams params) {
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  const int64_t first = int64_t{blockIdx.x} * params.chosen;
  for (int64_t column = blockIdx.y * kMixThreads + threadIdx.x; column < params.sum.width;
       column += gridDim.y * kMixThreads) {
    float* sum = static_cast<float*>(params.sum.data) + blockIdx.x * params.sum.strides[0] + column;
    float total = *sum;
    visit_float(params.results.dtype, [&]<class T>(T) {
      const T* results = static_cast<const T*>(params.results.data) + column;
#pragma unroll 8
      for (int choice = 0; choice < params.chosen; ++choice) {
        const T result = results[params.rows[first + choice] * params.results.strides[0]];
        total = fmaf(static_cast<float>(result), params.shares[first + choice], total);
      }
    });
    *sum = total;
  }
}

}  // namespace

void route(const Gpu& gpu, const RouteParams& params) {
  launch(gpu, route_tokens,
         {static_cast<unsigned>(ceil_div(params.tokens, kRouteWarps)), 32 * kRouteWarps, 0, true},
         RouteArguments{params, gpu.counters});
}

void mix(const Gpu& gpu, const MixParams& params) {
  const auto columns = std::min<int64_t>(ceil_div(params.sum.width, kMixThreads), kMaxGridRows);
  launch(gpu, mix_results,
         {dim3(static_cast<unsigned>(params.sum.count), static_cast<unsigned>(columns)),
          kMixThreads, 0, true},
         params);
}

}  // namespace trine::cuda
