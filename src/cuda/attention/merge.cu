// A warp joins one row: lane i weighs part i, and then the lanes divide the channels.
#include "cuda/attention/softmax.cuh"
#include "cuda/launches.h"

namespace trine::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kLaneChannels = 4;
static_assert(kMaxMergedParts <= 32);

__global__ void __launch_bounds__(32 * kWarps) merge(const __grid_constant__ MergeParams params) {
  const int lane = threadIdx.x % 32;
  for (int64_t row = int64_t{blockIdx.x} * kWarps + threadIdx.x / 32; row < params.rows;
       row += int64_t{gridDim.x} * kWarps) {
    const int own = min(lane, params.parts - 1);
    const int64_t own_offset = params.offset(params.outs[own], row);
    const float lse = lane == own
                          ? load_float(params.lses[own], params.offset(params.lses[own], row))
                          : -INFINITY;
    const float shift = softmax_shift(warp_reduce(lse, Max()));
    const float weight = expf(lse - shift);
    const float sum = warp_reduce(weight, Sum());
    if (lane == 0) store_float(params.lse, params.offset(params.lse, row), shift + logf(sum));

    const int64_t out_offset = params.offset(params.out, row);
    for (int64_t first = 0; first < params.dim; first += 32 * kLaneChannels) {
      float values[kLaneChannels] = {};
      // A part with no keys may hold anything.
      for (unsigned left = __ballot_sync(kWholeWarp, lse != -INFINITY); left != 0;
           left &= left - 1) {
        const int part = __ffs(left) - 1;
        const Heads& view = params.outs[part];
        const int64_t offset = __shfl_sync(kWholeWarp, own_offset, part);
        const float share = __shfl_sync(kWholeWarp, weight / sum, part);
        visit_float(view.dtype, [&]<class T>(T) {
#pragma unroll
          for (int i = 0; i < kLaneChannels; ++i) {
            const int64_t channel = min(first + 32 * i + lane, params.dim - 1);
            values[i] +=
                share *
                static_cast<float>(static_cast<const T*>(view.data)[offset + channel * view.step]);
          }
        });
      }
#pragma unroll
      for (int i = 0; i < kLaneChannels; ++i) {
        const int64_t channel = first + 32 * i + lane;
        if (channel < params.dim)
          store_float(params.out, out_offset + channel * params.out.step, values[i]);
      }
    }
  }
}

}  // namespace

void merge_attention(const Gpu& gpu, const MergeParams& params) {
  launch(gpu, merge, {blocks_for(params.rows, kWarps), 32 * kWarps}, params);
}

}  // namespace trine::cuda
