// Merges attention results over disjoint sets of keys, weighting each by its log-sum-exp (LSE).
//
// Eight consecutive lanes merge one row, and divide its channels among them. Each lane computes the
// weights of all the parts for itself, which takes a warp no longer than if one lane did it.
#include <algorithm>
#include <span>

#include "cuda/attention/softmax.cuh"
#include "cuda/device/runs.cuh"
#include "cuda/launches.h"

namespace trine::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kRowLanes = 8;
constexpr int kBlockRows = kThreads / kRowLanes;
constexpr int kRuns = 4;  // The loads that a lane has in flight.

template <int kCount>
__global__ void __launch_bounds__(kThreads) merge(const __grid_constant__ MergeParams params) {
  constexpr int kRunStride = kRowLanes * kCount;
  const int lane = threadIdx.x % kRowLanes;
  for (int64_t row = int64_t{blockIdx.x} * kBlockRows + threadIdx.x / kRowLanes; row < params.rows;
       row += int64_t{gridDim.x} * kBlockRows) {
    const int64_t outer = row / params.heads / params.tokens;
    const int64_t token = row / params.heads % params.tokens;
    const int64_t head = row % params.heads;
    const auto start = [&](const Heads& view) { return view.offset(outer, token, head); };
    // FlashAttention marks an empty part with +inf.
    const auto lse_of = [&](int part) {
      const float lse = load_float(params.lses[part], start(params.lses[part]));
      return lse == INFINITY ? -INFINITY : lse;
    };
    float largest = -INFINITY;
    for (int part = 0; part < params.parts; ++part) largest = max(largest, lse_of(part));
    const float shift = softmax_shift(largest);
    float sum = 0;
    for (int part = 0; part < params.parts; ++part) sum += expf(lse_of(part) - shift);
    if (lane == 0) store_float(params.lse, start(params.lse), shift + logf(sum));

    for (int64_t first = lane * kCount; first < params.dim; first += kRuns * kRunStride) {
      Run<kCount> merged[kRuns] = {};
      for (int part = 0; part < params.parts; ++part) {
        const float lse = lse_of(part);
        if (lse == -INFINITY) continue;  // A part with no keys may hold anything, even NaN.
        const float share = expf(lse - shift) / sum;
        visit_float(params.outs[part].dtype, [&]<class T>(T) {
          Heads view = params.outs[part];
          view.dtype = kDTypeOf<T>;
#pragma unroll
          for (int i = 0; i < kRuns; ++i) {
            const int64_t channel = min(first + i * kRunStride, params.dim - kCount);
            const Run<kCount> run = load_run<kCount>(view, start(view), channel);
#pragma unroll
            for (int j = 0; j < kCount; ++j) merged[i].values[j] += share * run.values[j];
          }
        });
      }
#pragma unroll
      for (int i = 0; i < kRuns; ++i) {
        const int64_t channel = first + i * kRunStride;
        if (channel < params.dim) store_run(params.out, start(params.out), channel, merged[i]);
      }
    }
  }
}

}  // namespace

void merge_attention(const Gpu& gpu, const MergeParams& params) {
  const auto in_fours = [&](const Heads& view) {
    return is_vectorizable(view, params.dim, 4 * size_of(view.dtype));
  };
  const bool fours =
      in_fours(params.out) && std::ranges::all_of(std::span(params.outs, params.parts), in_fours);
  launch(gpu, fours ? merge<4> : merge<1>, {blocks_for(params.rows, kBlockRows), kThreads}, params);
}

}  // namespace trine::cuda
