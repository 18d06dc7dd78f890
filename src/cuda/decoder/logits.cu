// Adjusting logits, and their log-probabilities.
//
// To adjust, a block copies one stretch of a row through the mask, and then applies those of the
// row's edits that fall in its stretch.
//
// For log-probabilities a block takes a whole row, so the order of its sums is fixed. One pass
// gives the softmax's sum and each thread's best token. The alternatives then come out one a round:
// the block takes the best of the threads' tokens, and the winner's warp finds that thread's next
// best.
#include "core/logit_params.h"
#include "cuda/device/reduce.cuh"
#include "cuda/device/runs.cuh"
#include "cuda/launches.h"
#include "cuda/ptx/math.cuh"

namespace trine::cuda {
namespace {

constexpr int kAdjustThreads = 256;
constexpr int kStretch = 8192;
constexpr int kThreads = 1024;
constexpr int kLoads = 4;  // That each thread has in flight.

// A run past the end of the row is minus infinity.
template <int kCount>
__device__ __forceinline__ Run<kCount> load_logits(const Rows& logits, int64_t row, int first) {
  Run<kCount> run;
#pragma unroll
  for (float& value : run.values) value = -INFINITY;
  if (first >= logits.width) return run;
  return load_run<kCount>(Floats{logits.data, DType::kF32, 1}, row * logits.width, first);
}

template <int kCount>
__global__ void __launch_bounds__(kAdjustThreads) adjust_rows(const AdjustParams params) {
  const int64_t row = blockIdx.x;
  const int64_t vocab = params.logits.width;
  const int begin = static_cast<int>(blockIdx.y) * kStretch;
  const int end = min(begin + kStretch, static_cast<int>(vocab));
  float* out = static_cast<float*>(params.out.data) + row * vocab;
  Rows f32_out = params.out;
  f32_out.dtype = DType::kF32;  // This removes the branches on the type.
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  const RowAdjustment adjustment = params.rows[row];
  const auto mask_from = [&](int token) {
    if (adjustment.mask == RowAdjustment::kNoMask || token >= end) return ~0U;
    return params.masks[adjustment.mask * mask_words(vocab) + token / 32] >> (token % 32);
  };

  constexpr int kStride = kAdjustThreads * kCount;
  for (int first = begin + kCount * threadIdx.x; first < end; first += kLoads * kStride) {
    Run<kCount> runs[kLoads];
    uint32_t allowed[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      runs[i] = load_logits<kCount>(params.logits, row, first + i * kStride);
      allowed[i] = mask_from(first + i * kStride);
    }
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
#pragma unroll
      for (int j = 0; j < kCount; ++j) {
        if ((allowed[i] >> j & 1U) == 0) runs[i].values[j] = -INFINITY;
      }
      if (first + i * kStride >= end) break;
      store_run(f32_out, row * vocab, first + i * kStride, runs[i]);
    }
  }
  __syncthreads();
  for (int i = threadIdx.x; i < adjustment.edits; i += kAdjustThreads) {
    const TokenEdit edit = params.edits[adjustment.first_edit + i];
    if (edit.token < begin || edit.token >= end) continue;
    out[edit.token] = edit.apply(out[edit.token], params.draws[row].options);
  }
}

// Keys order as their logits do, and of equal logits the lowest token has the largest. None is 0.
__device__ uint64_t key_of(float logit, int token) {
  const uint32_t bits = __float_as_uint(logit + 0.0F);
  const uint32_t ordered = bits >> 31U != 0 ? ~bits : bits | 0x80000000U;
  return static_cast<uint64_t>(ordered) << 32U | ~static_cast<uint32_t>(token);
}

__device__ int token_of(uint64_t key) { return static_cast<int>(~static_cast<uint32_t>(key)); }

// The whole warp finds the largest key below `bound` among the tokens of the block's thread
// `owner`.
template <int kCount>
__device__ uint64_t next_key(const Rows& logits, int64_t row, int owner, uint64_t bound) {
  constexpr int kStride = kThreads * kCount;
  uint64_t best = 0;
  for (int first = owner * kCount + threadIdx.x % 32 * kStride; first < logits.width;
       first += 32 * kStride) {
    const Run<kCount> run = load_logits<kCount>(logits, row, first);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const uint64_t key = key_of(run.values[i], first + i);
      if (key < bound) best = max(best, key);
    }
  }
  return warp_reduce(best, Max());
}

template <int kCount>
__global__ void __launch_bounds__(kThreads, 1) logprobs_of_rows(const LogprobParams params) {
  constexpr int kStride = kThreads * kCount;
  constexpr float kLog2E = 1.442695041F;
  const int64_t row = blockIdx.x;
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();

  // The thread's sum is relative to `base`, which stays finite while its logits are all -inf.
  float largest = -INFINITY;
  float base = -3e38F;
  float sum = 0;
  int best = kCount * threadIdx.x;
  for (int first = best; first < params.logits.width; first += kLoads * kStride) {
    Run<kCount> runs[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      runs[i] = load_logits<kCount>(params.logits, row, first + i * kStride);
    }
#pragma unroll
    for (int i = 0; i < kLoads * kCount; ++i) {
      const float logit = runs[i / kCount].values[i % kCount];
      if (logit > largest) best = first + i / kCount * kStride + i % kCount;
      largest = fmaxf(largest, logit);
    }
    sum *= ptx::exp2((base - fmaxf(base, largest)) * kLog2E);
    base = fmaxf(base, largest);
#pragma unroll
    for (int i = 0; i < kLoads * kCount; ++i) {
      sum += ptx::exp2((runs[i / kCount].values[i % kCount] - base) * kLog2E);
    }
  }
  const float top = block_reduce<kThreads>(base, Max());
  const float shift = logf(block_reduce<kThreads>(sum * ptx::exp2((base - top) * kLog2E), Sum()));

  int token = threadIdx.x == 0 ? params.tokens[row] : 0;  // Thread i writes entry i.
  uint64_t own = best < params.logits.width ? key_of(largest, best) : 0;
  for (int place = 1; place <= params.alternatives; ++place) {
    const uint64_t winner = block_reduce<kThreads>(own, Max());
    if (threadIdx.x == place && winner != 0) token = token_of(winner);
    const int owner = token_of(winner) / kCount % kThreads;
    if (winner == 0 || owner / 32 != threadIdx.x / 32 || place == params.alternatives) continue;
    const uint64_t next = next_key<kCount>(params.logits, row, owner, winner);
    if (threadIdx.x == owner) own = next;
  }
  if (threadIdx.x > params.alternatives) return;
  const float logit = load_logits<1>(params.logits, row, token).values[0];
  params.out[row * (1 + params.alternatives) + threadIdx.x] = {token, logit - top - shift};
}

}  // namespace

void adjust_logits(const Gpu& gpu, const AdjustParams& params) {
  const Grid grid{.blocks = {static_cast<unsigned>(params.logits.count),
                             static_cast<unsigned>(ceil_div(params.logits.width, kStretch))},
                  .threads = kAdjustThreads,
                  .early_start = true};
  const bool by_fours = takes_fours(params.logits) && takes_fours(params.out);
  launch(gpu, by_fours ? adjust_rows<4> : adjust_rows<1>, grid, params);
}

void log_probabilities(const Gpu& gpu, const LogprobParams& params) {
  const Grid grid{.blocks = static_cast<unsigned>(params.logits.count),
                  .threads = kThreads,
                  .early_start = true};
  launch(gpu, takes_fours(params.logits) ? logprobs_of_rows<4> : logprobs_of_rows<1>, grid, params);
}

}  // namespace trine::cuda
