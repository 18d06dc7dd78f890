// A GEMV for a dense layer with one token and 16-bit weights. It is bound by memory bandwidth, so
// it uses no tensor cores or shared memory: each warp reads one weight row in 16-byte loads.
#include "cuda/device/floats.cuh"
#include "cuda/device/reduce.cuh"
#include "cuda/launches.h"
#include "cuda/ptx/launch.cuh"

namespace trine::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kLanes = 8;  // Elements in a load.

template <class T>
__global__ void __launch_bounds__(32 * kWarps)
    dense_vector(const __grid_constant__ DenseLinearParams params) {
  constexpr int kBatch = 5;  // Loads in flight.
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  const int64_t vectors = params.x.width / kLanes;
  const auto* x = static_cast<const uint4*>(params.x.data);
  for (int64_t row = int64_t{blockIdx.x} * kWarps + threadIdx.x / 32; row < params.weight.count;
       row += int64_t{gridDim.x} * kWarps) {
    const auto* weights = reinterpret_cast<const uint4*>(static_cast<const T*>(params.weight.data) +
                                                         row * params.weight.strides[0]);
    float sums[2] = {};
    for (int64_t first = threadIdx.x % 32; first < vectors; first += 32 * kBatch) {
      uint4 batch[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        batch[i] = __ldcs(weights + min(first + 32 * i, vectors - 1));
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + 32 * i >= vectors) continue;
        const uint4 bits = x[first + 32 * i];
        const auto left = bits_as<Vector<T, kLanes>>(bits);
        const auto right = bits_as<Vector<T, kLanes>>(batch[i]);
#pragma unroll
        for (int j = 0; j < kLanes; ++j) {
          sums[j % 2] += static_cast<float>(left.lanes[j]) * static_cast<float>(right.lanes[j]);
        }
      }
    }
    const float sum = warp_reduce(sums[0] + sums[1], Sum());
    if (threadIdx.x % 32 == 0) store_float(params.out, row * params.out.step, sum);
  }
}

}  // namespace

bool try_dense_vector(const Gpu& gpu, const DenseLinearParams& params) {
  const DType dtype = params.weight.dtype;
  if (params.x.count != 1 || params.order != SumOrder::kFree || dtype == DType::kF32 ||
      params.x.dtype != dtype || params.x.width % kLanes != 0 || !is_aligned(params.x, 16) ||
      !is_aligned(params.weight, 16)) {
    return false;
  }
  launch(gpu, dtype == DType::kF16 ? dense_vector<__half> : dense_vector<__nv_bfloat16>,
         {blocks_for(params.weight.count, kWarps), 32 * kWarps, 0, true}, params);
  return true;
}

}  // namespace trine::cuda
