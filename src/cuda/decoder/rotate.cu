// RoPE in place, for the public op. A block takes one token. It computes that token's cosines and
// sines once, and its threads then take a few pairs of one head at a time.
#include "cuda/device/runs.cuh"
#include "cuda/launches.h"
#include "cuda/ptx/launch.cuh"

namespace trine::cuda {
namespace {

constexpr int kThreads = 256;

// A thread loads two runs. They hold the same channels of both halves, or else follow each other.
template <int kRun, bool kInterleaved>
__global__ void __launch_bounds__(kThreads)
    rotate_pairs(const __grid_constant__ RotateParams params) {
  __shared__ float cosines[kMostRotatedPairs];
  __shared__ float sines[kMostRotatedPairs];
  const int runs = params.pairs / kRun;
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  for (int64_t index = blockIdx.x; index < params.batch * params.tokens; index += gridDim.x) {
    const int64_t outer = index / params.tokens;
    const int64_t token = index % params.tokens;
    const auto position = static_cast<float>(params.positions.at(outer, token));
    __syncthreads();  // The last token's angles are no longer needed.
    for (int pair = threadIdx.x; pair < params.pairs; pair += kThreads) {
      const float frequency = load_float(params.frequencies, pair * params.frequencies.step);
      sincosf(position * frequency, &sines[pair], &cosines[pair]);
    }
    __syncthreads();
    for (int64_t item = threadIdx.x; item < (params.heads + params.kv_heads) * runs;
         item += kThreads) {
      const int64_t head = item / runs;
      const int pair = static_cast<int>(item - head * runs) * kRun;
      const bool is_key = head >= params.heads;
      const Heads& x = is_key ? params.k : params.q;
      const int64_t start = x.offset(outer, token, is_key ? head - params.heads : head);
      const int channels[2] = {kInterleaved ? 2 * pair : pair,
                               kInterleaved ? 2 * pair + kRun : pair + params.pairs};
      Run<kRun> values[2] = {load_run<kRun>(x, start, channels[0]),
                             load_run<kRun>(x, start, channels[1])};
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        const int first = kInterleaved ? 2 * i : i;
        const int second = first + (kInterleaved ? 1 : kRun);
        float& a = values[first / kRun].values[first % kRun];
        float& b = values[second / kRun].values[second % kRun];
        const float turned = a * cosines[pair + i] - b * sines[pair + i];
        b = b * cosines[pair + i] + a * sines[pair + i];
        a = turned;
      }
      store_run(x, start, channels[0], values[0]);
      store_run(x, start, channels[1], values[1]);
    }
  }
}

}  // namespace

void rotate(const Gpu& gpu, const RotateParams& params) {
  bool fours = true;
  for (const Heads& view : {params.q, params.k}) {
    fours = fours && is_vectorizable(view, params.pairs, 4 * size_of(view.dtype));
  }
  const auto kernel = params.interleaved
                          ? (fours ? rotate_pairs<4, true> : rotate_pairs<1, true>)
                          : (fours ? rotate_pairs<4, false> : rotate_pairs<1, false>);
  launch(gpu, kernel, {blocks_for(params.batch * params.tokens, 1), kThreads, 0, true}, params);
}

}  // namespace trine::cuda
