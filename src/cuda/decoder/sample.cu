// Greedy, top-k and top-p sampling. Several blocks search a row for its largest logit, and the last
// of them to finish does the rest alone. Each of its threads then owns every kThreads-th weight,
// which is the unnormalised probability exp((logit - max) / temperature).
//
// Nothing is sorted. Positive floats order as their bit patterns do, so top-k and top-p each find
// their threshold (the cut) by a binary search over those bits, and each thread keeps a list in
// scratch of its weights that are still undecided. The draw walks the tokens thread by thread,
// since any fixed order gives the right distribution.
#include <algorithm>
#include <cfloat>

#include "cuda/device/floats.cuh"
#include "cuda/device/reduce.cuh"
#include "cuda/launches.h"

namespace trine::cuda {
namespace {

constexpr int kThreads = 1024;

struct Arguments {
  SampleParams params;
  float* scratch;
  unsigned* counters;
};

struct Peak {
  // Returns the block's largest logit, and the first token that has it.
  __device__ Peak reduced() const {
    const float max = block_reduce<kThreads>(logit, Max());
    return {max, -block_reduce<kThreads>(logit == max ? -token : INT32_MIN, Max())};
  }

  float logit = -INFINITY;
  int token = 0;
};

// Calls body(i, read(i)) for every kThreads-th i from the thread's own, with many reads in flight.
template <class Read, class Body>
__device__ __forceinline__ void for_own(int count, Read read, Body body) {
  constexpr int kBatch = 8;
  for (int first = threadIdx.x; first < count; first += kBatch * kThreads) {
    const int left = count - first;
    float batch[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      batch[i] = i * kThreads < left ? read(first + i * kThreads) : 0;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (i * kThreads < left) body(first + i * kThreads, batch[i]);
    }
  }
}

// A thread's list lies at every kThreads-th place, and no other thread reads it.
struct List {
  __device__ void add(float weight) {
    data[end] = weight;
    end += kThreads;
  }

  // Finds the largest cut, up to 1, at which the count of the block's remaining weights (or their
  // sum, if not `counting`) is still at least `goal`. It leaves the list empty.
  __device__ float find_cut(float goal, bool counting) {
    float low = 0;
    float high = INFINITY;
    float above = 0;  // The measure of this thread's weights of at least `high`.
    for (unsigned bit = 1U << 29U; bit != 0; bit >>= 1U) {
      const float trial = __uint_as_float(__float_as_uint(low) | bit);
      if (trial > 1) continue;
      float measure = above;
      const int listed = end;
      end = threadIdx.x;
      for_own(
          listed, [&](int i) { return data[i]; },
          [&](int, float weight) {
            if (weight < low || weight >= high) return;
            add(weight);
            if (weight >= trial) measure += counting ? 1 : weight;
          });
      if (block_reduce<kThreads>(measure, Sum()) >= goal) {
        low = trial;
      } else {
        high = trial;
        above = measure;
      }
    }
    end = threadIdx.x;
    return low;
  }

  float* data;
  int end = threadIdx.x;
};

// The sum of `share` over the threads before this one.
__device__ float sum_before(float share) {
  __shared__ float shares[kThreads];
  shares[threadIdx.x] = share;
  __syncthreads();
  float sum = 0;
#pragma unroll 16
  for (unsigned thread = 0; thread < threadIdx.x; ++thread) sum += shares[thread];
  return sum;
}

// Returns the token in the row's last block, and -1 in the others.
template <class T>
__device__ int sample_row(const Arguments& arguments, int64_t row) {
  const Rows& logits = arguments.params.logits;
  const SampleRow& draw = arguments.params.rows[row];
  const T* data = static_cast<const T*>(logits.data) + logits.offset(row);
  const auto logit = [&](int i) { return static_cast<float>(data[i * logits.step]); };

  const auto vocab = static_cast<int>(logits.width);
  float* scratch = arguments.scratch + row * vocab;
  const int slices = static_cast<int>(gridDim.y);
  const int slice = ceil_div(vocab, slices);
  const int first = static_cast<int>(blockIdx.y) * slice;
  Peak peak;
  for_own(
      min(slice, vocab - first), [&](int i) { return logit(first + i); },
      [&](int i, float value) {
        if (value > peak.logit) peak = {value, first + i};
      });
  peak = peak.reduced();
  if (slices > 1) {
    if (threadIdx.x == 0) {
      scratch[blockIdx.y] = peak.logit;
      scratch[slices + blockIdx.y] = __int_as_float(peak.token);
    }
    if (!is_last_block(arguments.counters + row, slices)) return -1;
    const int own = static_cast<int>(threadIdx.x) % slices;
    peak = Peak{__ldcg(scratch + own), __float_as_int(__ldcg(scratch + slices + own))}.reduced();
  }
  const float temperature = draw.options.temperature;
  if (temperature <= 0) return peak.token;

  float cut = 0;
  const auto for_kept = [&](auto body) {
    for_own(vocab, logit, [&](int i, float value) {
      const float weight = __expf(__fdividef(value - peak.logit, fmaxf(temperature, FLT_MIN)));
      if (weight >= cut) body(i, weight);
    });
  };
  const auto top_k = static_cast<float>(draw.options.top_k);
  const float top_p = draw.options.top_p;
  List list{scratch};
#pragma unroll 1
  for (int pass = 0; pass < 2; ++pass) {
    const bool counting = pass == 0;
    if (counting ? top_k <= 0 : top_p >= 1) continue;
    float sum = 0;
    for_kept([&](int, float weight) {
      list.add(weight);
      sum += weight;
    });
    const float goal = counting ? top_k : top_p * block_reduce<kThreads>(sum, Sum());
    cut = fmaxf(cut, list.find_cut(goal, counting));
  }

  // The token at which the running sum of the kept weights passes its share of their total.
  float share = 0;
  for_kept([&](int, float weight) { share += weight; });
  float left = draw.uniform * block_reduce<kThreads>(share, Sum()) - sum_before(share);
  int token = -1;
  if (left >= 0 && left < share) {
    for_kept([&](int i, float weight) {
      if (left >= 0 && weight > 0) token = i;
      left -= weight;
    });
  }
  token = block_reduce<kThreads>(token, Max());
  return token >= 0 ? token : peak.token;
}

__global__ void __launch_bounds__(kThreads, 1)
    sample_rows(const __grid_constant__ Arguments arguments) {
  const SampleParams& params = arguments.params;
  for (int64_t row = blockIdx.x; row < params.logits.count; row += gridDim.x) {
    const int token =
        visit_float(params.logits.dtype, [&]<class T>(T) { return sample_row<T>(arguments, row); });
    if (threadIdx.x == 0 && token >= 0) params.tokens[row * params.token_stride] = token;
  }
}

}  // namespace

void sample(const Gpu& gpu, const SampleParams& params, float* scratch) {
  const int64_t slices = std::min(params.logits.width / (4 * kThreads),
                                  gpu.facts.multiprocessors / params.logits.count);
  const dim3 blocks(blocks_for(params.logits.count, 1),
                    static_cast<unsigned>(std::max<int64_t>(slices, 1)));
  launch(gpu, sample_rows, {blocks, kThreads}, Arguments{params, scratch, gpu.counters});
}

}  // namespace trine::cuda
