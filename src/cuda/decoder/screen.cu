// The screened head's own kernels, which follow core/screen_rule.h. The first rounds a hidden state
// in each block. Rescoring takes two more. In one, a warp finds and scores the leader of one group
// for one row. In the other, a block takes one group for a few rows: it finds their cutoffs from
// the leaders, lists the candidates in shared memory, and deals them to its warps.
//
// A warp scores one token for one row, always in the same order, so a logit has the same bits in
// any batch.
#include "core/screen_rule.h"
#include "cuda/device/floats.cuh"
#include "cuda/device/reduce.cuh"
#include "cuda/launches.h"
#include "cuda/ptx/copy.cuh"

namespace trine::cuda {
namespace {

constexpr int kThreads = 512;
constexpr int kLeaderWarps = 8;
constexpr int kBlockRows = 8;  // The rows that a block rescores together.

struct Arguments {
  RescoreParams params;
  float* leaders;  // [rows, kScreenGroups]
};

template <class T>
__global__ void __launch_bounds__(kThreads)
    round_states(const __grid_constant__ ScreenInputParams params) {
  const auto width = static_cast<int>(params.x.width);
  ptx::let_next_kernel_start();
  for (int i = threadIdx.x; i < width; i += kThreads) ptx::prefetch_near(params.columns + i);
  ptx::prefetch_arguments(params);
  ptx::wait_for_previous_kernel();
  const int64_t start = int64_t{blockIdx.x} * width;
  const T* x = static_cast<const T*>(params.x.data) + start;
  float peak = 0;
#pragma unroll 8
  for (int i = threadIdx.x; i < width; i += kThreads) {
    peak = fmaxf(peak, ScreenRounder::magnitude(static_cast<float>(x[i]), params.columns[i]));
  }
  ScreenRounder rounder(block_reduce<kThreads>(peak, Max()));
#pragma unroll 4
  for (int i = threadIdx.x; i < width; i += kThreads) {
    params.codes[start + i] = rounder.round(static_cast<float>(x[i]), params.columns[i]);
  }
  const ScreenInput input{rounder.input.unit, block_reduce<kThreads>(rounder.input.shift, Sum()),
                          block_reduce<kThreads>(rounder.input.dither, Sum()),
                          block_reduce<kThreads>(rounder.input.squares, Sum())};
  if (threadIdx.x == 0) params.inputs[blockIdx.x] = input;
}

// The whole warp computes one exact logit.
template <class T>
__device__ __forceinline__ float score(const RescoreParams& params, int64_t row, int token) {
  constexpr int kLanes = 16 / sizeof(T);
  constexpr int kBatch = kLanes / 2;  // Loads in flight.
  const int vectors = static_cast<int>(params.x.width) / kLanes;
  const int lane = threadIdx.x % 32;
  const uint4* x = static_cast<const uint4*>(params.x.data) + row * vectors;
  const uint4* weights = static_cast<const uint4*>(params.weight.data) + int64_t{token} * vectors;
  // The later batches then need not wait for memory.
  for (int i = 32 * kBatch + 4 * lane; i < vectors; i += 4 * 32) ptx::prefetch_far(weights + i);
  float sums[2] = {};
  for (int first = lane; first < vectors; first += 32 * kBatch) {
    uint4 lefts[kBatch];
    uint4 rights[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const bool is_there = first + 32 * i < vectors;
      rights[i] = is_there ? __ldcg(weights + first + 32 * i) : uint4{};
      lefts[i] = is_there ? x[first + 32 * i] : uint4{};
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const auto left = bits_as<Vector<T, kLanes>>(lefts[i]);
      const auto right = bits_as<Vector<T, kLanes>>(rights[i]);
#pragma unroll
      for (int j = 0; j < kLanes; ++j) {
        sums[j % 2] = fmaf(left.lanes[j], right.lanes[j], sums[j % 2]);
      }
    }
  }
  return warp_reduce(sums[0] + sums[1], Sum());
}

__device__ float* logits_of(const RescoreParams& params, int64_t row) {
  return static_cast<float*>(params.logits.data) + row * params.logits.width;
}

// A group with no leader, or with one whose logit is NaN, gets minus infinity.
template <class T>
__global__ void __launch_bounds__(32 * kLeaderWarps, 3)
    score_leaders(const __grid_constant__ Arguments arguments) {
  constexpr int kBatch = 16;
  const RescoreParams& params = arguments.params;
  const int64_t warp = int64_t{blockIdx.x} * kLeaderWarps + threadIdx.x / 32;
  const int64_t row = blockIdx.x / (kScreenGroups / kLeaderWarps);
  const auto vocab = static_cast<int>(params.logits.width);
  constexpr int kStride = token_in_group(0, 32);
  ptx::let_next_kernel_start();
  ptx::prefetch_arguments(arguments);
  ptx::wait_for_previous_kernel();
  const ScreenRule rule(params, row);
  const float* logits = logits_of(params, row);
  float best = -INFINITY;
  int leader = 0;
  for (int first = token_in_group(warp % kScreenGroups, threadIdx.x % 32); first < vocab;
       first += kBatch * kStride) {
    float stored[kBatch];
    float scales[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int token = first + i * kStride;
      stored[i] = token < vocab ? logits[token] : NAN;
      scales[i] = token < vocab ? params.rows[token].scale : NAN;
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const float estimate = rule.estimate(stored[i], {scales[i]});
      if (estimate > best) leader = first + i * kStride;
      best = fmaxf(best, estimate);
    }
  }
  float logit = warp_reduce(best, Max());
  leader = __reduce_max_sync(kWholeWarp, best == logit ? leader : 0);
  if (rule.among() == 1) {
    // Greedy decoding needs only the best leader, so a block scores no more than its own best.
    __shared__ float of_warps[kLeaderWarps];
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = logit;
    __syncthreads();
    if (logit < warp_reduce<kLeaderWarps>(of_warps[threadIdx.x % kLeaderWarps], Max()))
      logit = -INFINITY;
  }
  if (logit > -INFINITY) {
    // A lower bound serves as well, and the exact head's own logit gives one for nothing.
    logit =
        params.screened ? score<T>(params, row, leader) : logit - rule.slack(params.rows[leader]);
  }
  if (threadIdx.x % 32 == 0) arguments.leaders[warp] = fmaxf(logit, -INFINITY);
}

// Maps the bits of floats to signed integers of the same order, and back.
__device__ int in_order(int bits) { return bits < 0 ? bits ^ INT32_MAX : bits; }

// The whole warp finds the cutoff of one row.
__device__ float cutoff_of(const ScreenRule& rule, const float* leaders) {
  float own[kScreenGroups / 32];
  float best = -INFINITY;
#pragma unroll
  for (int i = 0; i < kScreenGroups / 32; ++i) {
    own[i] = leaders[32 * i + threadIdx.x % 32];
    best = fmaxf(best, own[i]);
  }
  best = warp_reduce(best, Max());
  if (rule.among() == 1) return rule.cutoff_at(best);
  if (rule.among() > kScreenGroups) return -INFINITY;
  if (rule.among() == 0) {
    float weights = 0;
#pragma unroll
    for (const float leader : own) weights += rule.weight(leader, best);
    return rule.cutoff_below(best, warp_reduce(weights, Sum()));
  }
  // A binary search for the leader of that rank. Its last bits are left low, which is safe.
  int found = INT32_MIN;
#pragma unroll 1
  for (unsigned bit = 1U << 31U; bit >= 1U << 10U; bit >>= 1U) {
    const auto trial = static_cast<int>(found + bit);
    int reached = 0;
#pragma unroll
    for (const float leader : own) reached += in_order(__float_as_int(leader)) >= trial;
    if (__reduce_add_sync(kWholeWarp, reached) >= rule.among()) found = trial;
  }
  return rule.cutoff_at(__int_as_float(in_order(found)));
}

template <class T>
__global__ void __launch_bounds__(kThreads, 2)
    score_candidates(const __grid_constant__ Arguments arguments) {
  __shared__ ScreenRule rules[kBlockRows];
  __shared__ float cutoffs[kBlockRows];
  __shared__ uint16_t list[kThreads * kBlockRows];  // Of a thread times kBlockRows, plus a row.
  __shared__ int listed;
  const RescoreParams& params = arguments.params;
  const int group = blockIdx.x % kScreenGroups;
  const int64_t first_row = int64_t{blockIdx.x} / kScreenGroups * kBlockRows;
  const auto rows = static_cast<int>(min(params.x.count - first_row, int64_t{kBlockRows}));
  const auto vocab = static_cast<int>(params.logits.width);
  const int warp = threadIdx.x / 32;
  ptx::let_next_kernel_start();
  ptx::prefetch_arguments(arguments);
  ptx::wait_for_previous_kernel();
  for (int first = 0; token_in_group(group, first) < vocab; first += kThreads) {
    const int token = token_in_group(group, first + threadIdx.x);
    const int own_rows = token < vocab ? rows : 0;
    const ScreenRow weight_row = token < vocab ? params.rows[token] : ScreenRow{};
    float stored[kBlockRows];
#pragma unroll
    for (int i = 0; i < kBlockRows; ++i) {
      if (i < own_rows) stored[i] = logits_of(params, first_row + i)[token];
    }
    if (first == 0 && warp < rows) {
      const ScreenRule rule(params, first_row + warp);
      const float cutoff = cutoff_of(rule, arguments.leaders + (first_row + warp) * kScreenGroups);
      if (threadIdx.x % 32 == 0) {
        rules[warp] = rule;
        cutoffs[warp] = cutoff;
      }
    }
    if (threadIdx.x == 0) listed = 0;
    __syncthreads();

    // A token's entries lie together, so that its row of the head comes from memory only once.
    unsigned wanted = 0;
#pragma unroll
    for (int i = 0; i < kBlockRows; ++i) {
      if (i >= own_rows || rules[i].leaves_row_alone()) continue;
      const float estimate = rules[i].estimate(stored[i], weight_row);
      if (rules[i].is_candidate(estimate, weight_row, cutoffs[i])) {
        wanted |= 1U << i;
      } else if (params.screened) {
        logits_of(params, first_row + i)[token] = estimate;
      }
    }
    for (int place = wanted != 0 ? atomicAdd(&listed, __popc(wanted)) : 0; wanted != 0;
         wanted &= wanted - 1) {
      list[place++] = static_cast<uint16_t>(threadIdx.x * kBlockRows + __ffs(wanted) - 1);
    }
    __syncthreads();

    for (int place = warp; place < listed; place += kThreads / 32) {
      // The warp's next row comes from memory meanwhile.
      if (const int next = place + kThreads / 32; next < listed) {
        const T* weights =
            static_cast<const T*>(params.weight.data) +
            token_in_group(group, first + list[next] / kBlockRows) * params.weight.strides[0];
        constexpr int kLine = 128 / sizeof(T);
        for (int at = threadIdx.x % 32 * kLine; at < params.weight.width; at += 32 * kLine)
          ptx::prefetch_far(weights + at);
      }
      const int64_t row = first_row + list[place] % kBlockRows;
      const int candidate = token_in_group(group, first + list[place] / kBlockRows);
      const float logit = score<T>(params, row, candidate);
      if (threadIdx.x % 32 == 0) logits_of(params, row)[candidate] = logit;
    }
    __syncthreads();
  }
}

}  // namespace

void screen_input(const Gpu& gpu, const ScreenInputParams& params) {
  visit_float(params.x.dtype, [&]<class T>(T) {
    launch(gpu, round_states<T>, {static_cast<unsigned>(params.x.count), kThreads, 0, true},
           params);
  });
}

size_t rescore_scratch(const Rows& x) { return x.count * kScreenGroups * sizeof(float); }

void rescore(const Gpu& gpu, const RescoreParams& params, std::byte* scratch) {
  const Arguments arguments{params, reinterpret_cast<float*>(scratch)};
  const auto rows = static_cast<unsigned>(params.x.count);
  visit_float(params.x.dtype, [&]<class T>(T) {
    launch(gpu, score_leaders<T>,
           {rows * (kScreenGroups / kLeaderWarps), 32 * kLeaderWarps, 0, true}, arguments);
    launch(gpu, score_candidates<T>,
           {ceil_div(rows, kBlockRows) * kScreenGroups, kThreads, 0, true}, arguments);
  });
}

}  // namespace trine::cuda
