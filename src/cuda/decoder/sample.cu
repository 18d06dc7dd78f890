// A block is one row. Its weights exp((logit - max) / temperature) go to scratch. Nothing is
// sorted: weights order as their bits do, so top-k and top-p each find their cut a bit at a time.
// The draw walks the tokens thread by thread, which is as good an order as any.
#include "cuda/device/floats.cuh"
#include "cuda/device/reduce.cuh"
#include "cuda/launches.h"

namespace trine::cuda {
namespace {

constexpr int kThreads = 1024;

struct Arguments {
  SampleParams params;
  float* scratch;
};

// A thread only ever reads the weights that it wrote.
struct Weights {
  // The number, or else the sum, of this thread's weights of at least `cut`.
  __device__ float share(float cut, bool counting) const {
    float sum = 0;
#pragma unroll 8
    for (int64_t i = threadIdx.x; i < count; i += kThreads) {
      const float weight = data[i];
      sum += weight >= cut ? (counting ? 1 : weight) : 0;
    }
    return sum;
  }

  __device__ float measure(float cut, bool counting) const {
    return block_reduce<kThreads>(share(cut, counting), Sum());
  }

  // The largest cut, up to 1, whose measure is still at least `goal`.
  __device__ float find_cut(float goal, bool counting) const {
    unsigned cut = 0;
    for (unsigned bit = 1U << 29U; bit != 0; bit >>= 1U) {
      const float trial = __uint_as_float(cut | bit);
      if (trial <= 1 && measure(trial, counting) >= goal) cut |= bit;
    }
    return __uint_as_float(cut);
  }

  float* data;
  int64_t count;
};

// The token at which the running sum of the kept weights passes `uniform` times their total, or -1.
__device__ int draw(const Weights& weights, float cut, float uniform) {
  __shared__ float shares[kThreads];
  const float share = weights.share(cut, false);
  shares[threadIdx.x] = share;
  float left = uniform * block_reduce<kThreads>(share, Sum());
  for (unsigned thread = 0; thread < threadIdx.x; ++thread) left -= shares[thread];
  int token = -1;
  for (int64_t i = threadIdx.x; i < weights.count && left >= 0; i += kThreads) {
    if (weights.data[i] >= cut) left -= weights.data[i];
    if (left < 0) token = static_cast<int>(i);
  }
  return block_reduce<kThreads>(token, Max());
}

template <class T>
__device__ int sample_row(const Arguments& arguments, int64_t row) {
  const Rows& logits = arguments.params.logits;
  const Rows& settings = arguments.params.settings;
  const T* data = static_cast<const T*>(logits.data) + logits.offset(row);
  const auto logit = [&](int64_t i) { return static_cast<float>(__ldg(data + i * logits.step)); };
  const auto setting = [&](int column) {
    return load_float(settings, settings.offset(row) + column * settings.step);
  };

  float largest = -INFINITY;
  int best = 0;
#pragma unroll 8
  for (int64_t i = threadIdx.x; i < logits.width; i += kThreads) {
    if (const float value = logit(i); value > largest) {
      largest = value;
      best = static_cast<int>(i);
    }
  }
  const float max = block_reduce<kThreads>(largest, Max());
  best = -block_reduce<kThreads>(largest == max ? -best : INT32_MIN, Max());
  const float temperature = setting(kTemperature);
  if (temperature <= 0) return best;

  const Weights weights{arguments.scratch + row * logits.width, logits.width};
#pragma unroll 4
  for (int64_t i = threadIdx.x; i < logits.width; i += kThreads) {
    weights.data[i] = expf((logit(i) - max) / temperature);
  }
  float cut = setting(kTopK) > 0 ? weights.find_cut(setting(kTopK), true) : 0;
  if (setting(kTopP) < 1) {
    cut = fmaxf(cut, weights.find_cut(setting(kTopP) * weights.measure(cut, false), false));
  }
  const int token = draw(weights, cut, setting(kUniform));
  return token >= 0 ? token : best;
}

__global__ void __launch_bounds__(kThreads)
    sample_rows(const __grid_constant__ Arguments arguments) {
  const SampleParams& params = arguments.params;
  for (int64_t row = blockIdx.x; row < params.logits.count; row += gridDim.x) {
    const int token =
        visit_float(params.logits.dtype, [&]<class T>(T) { return sample_row<T>(arguments, row); });
    if (threadIdx.x == 0) params.tokens[row * params.token_stride] = token;
  }
}

}  // namespace

void sample(const Gpu& gpu, const SampleParams& params, float* scratch) {
  launch(gpu, sample_rows, {blocks_for(params.logits.count, 1), kThreads},
         Arguments{params, scratch});
}

}  // namespace trine::cuda
