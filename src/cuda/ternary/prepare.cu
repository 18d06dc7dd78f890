// Writes x to scratch in the order of layout.h, quantised or split into terms. A block takes a
// token, and a thread writes whole vectors.
#include "cuda/device/floats.cuh"
#include "cuda/device/reduce.cuh"
#include "cuda/ptx/launch.cuh"
#include "cuda/ternary/arguments.cuh"

namespace trine::cuda {
namespace {

constexpr int kThreads = 256;

template <class T>
struct InputRow {
  __device__ float operator[](int64_t column) const {
    return column < width ? static_cast<float>(data[column * step]) : 0;
  }

  const T* data;
  int64_t step;
  int64_t width;
};

// Returns the factor that takes the row's largest magnitude to 127, or NaN if that is not finite.
template <class T>
__device__ float find_factor(const InputRow<T>& x) {
  // As integers, magnitudes order as floats do, and NaN is the largest.
  int largest = __float_as_int(kMinMagnitude);
  for (int64_t first = threadIdx.x; first < x.width; first += 16 * kThreads) {
#pragma unroll
    for (int i = 0; i < 16; ++i)
      largest = max(largest, __float_as_int(fabsf(x[first + i * kThreads])));
  }
  const float peak = __int_as_float(block_reduce<kThreads>(largest, Max()));
  return isfinite(peak) ? kInt8Peak / peak : NAN;
}

// The leading 8 bits of `rest`, which keeps the others. Truncation cannot overflow.
__device__ float take_term(float& rest) {
  const float term = isfinite(rest) ? __uint_as_float(__float_as_uint(rest) & 0xFFFF0000U) : rest;
  rest = isfinite(rest) ? rest - term : 0;
  return term;
}

template <class T, bool kInt8>
__global__ void __launch_bounds__(kThreads)
    prepare(const __grid_constant__ TernaryArguments arguments) {
  constexpr int kTerms = !kInt8 && std::is_same_v<T, float> ? 3 : 1;
  constexpr int kStepColumns = kInt8 ? 64 : 32;
  const Rows& rows = arguments.params.x;
  const int64_t token = blockIdx.x;
  const InputRow<T> x{static_cast<const T*>(rows.data) + rows.offset(token), rows.step, rows.width};
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  const float factor = kInt8 ? find_factor(x) : 1;
  if (threadIdx.x == 0) arguments.units[token] = 1 / factor;

  const int64_t steps = arguments.params.weight.padded_columns / kStepColumns;
  uint4* tile = arguments.activations + token / kTileTokens * steps * kTerms * 32 +
                token % kTileTokens * 4 + threadIdx.x % 4;
  for (int64_t step = threadIdx.x / 4; step < steps; step += kThreads / 4) {
    float values[kStepColumns / 4];
#pragma unroll
    for (int i = 0; i < kStepColumns / 4; ++i) {
      values[i] = x[step * kStepColumns + i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2];
    }
#pragma unroll
    for (int term = 0; term < kTerms; ++term) {
      uint32_t words[4] = {};
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        if constexpr (kInt8) {
#pragma unroll
          for (int byte = 0; byte < 4; ++byte) {
            const float value = values[4 * word + byte % 2 * 2 + byte / 2];
            words[word] |= (__float2int_rn(value * factor) & 0xFFU) << (8 * byte);
          }
        } else if constexpr (kTerms == 3) {
          words[word] = pack_pair<__nv_bfloat16>(take_term(values[2 * word]),
                                                 take_term(values[2 * word + 1]));
        } else {
          words[word] = pack_pair<T>(values[2 * word], values[2 * word + 1]);
        }
      }
      tile[(step * kTerms + term) * 32] = {words[0], words[1], words[2], words[3]};
    }
  }
}

}  // namespace

void launch_prepare(const Gpu& gpu, const TernaryArguments& arguments) {
  const TernaryLinearParams& params = arguments.params;
  visit_float(params.x.dtype, [&]<class T>(T) {
    launch(gpu, params.int8 ? prepare<T, true> : prepare<T, false>,
           {static_cast<unsigned>(params.x.count), kThreads, 0, true}, arguments);
  });
}

}  // namespace trine::cuda
