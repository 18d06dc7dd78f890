// Greedy, min-p, top-k and top-p sampling. A team of blocks takes one row: a cluster on Hopper, and
// a single block on older GPUs. The row is cut into tiles of four tokens for each thread, which are
// dealt to the team's blocks in turn. Each pass reads them again from the cache.
//
// A token's depth is how far its logit lies below the largest, over the temperature, and its mass
// is its unnormalised probability. Both are fixed-point integers, so sums are exact, and the token
// depends neither on the order of atomics nor on the size of the team.
//
// Nothing is sorted. Top-k and top-p each find the deepest token that they keep by a radix search,
// in which a round makes a histogram of the depths that are still undecided. If only some of
// the tokens at that depth are needed, the search goes on over their ids. The draw walks the
// tokens thread by thread, since any fixed order gives the right distribution.
#include <algorithm>
#include <cfloat>

#include "cuda/device/reduce.cuh"
#include "cuda/device/runs.cuh"
#include "cuda/launches.h"
#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/math.cuh"

namespace trine::cuda {
namespace {

constexpr int kThreads = 1024;  // A histogram has a bin for each.
constexpr int kTileTokens = 4 * kThreads;
constexpr int kMostBlocks = 8;  // In a team.

// The mass halves with each kOctave of depth, and rounds to 0 beyond kDeepest.
constexpr float kOctave = 0x1p26F;
constexpr uint32_t kDeepest = INT32_MAX;

struct Arguments {
  SampleParams params;
  int blocks;  // In a team.
};

struct Team {
  __device__ void sync() const {
#if __CUDA_ARCH__ >= 900
    if (blocks > 1) {
      ptx::arrive_in_cluster();
      return ptx::wait_in_cluster();
    }
#endif
    __syncthreads();
  }

  // Reads a shared variable of one of the team's blocks.
  template <class T>
  __device__ T read(const T& variable, int block) const {
#if __CUDA_ARCH__ >= 900
    if (blocks > 1) return *static_cast<const T*>(__cluster_map_shared_rank(&variable, block));
#endif
    return variable;
  }

  __device__ uint64_t sum(const uint64_t& variable) const {
    uint64_t total = 0;
#pragma unroll
    for (int block = 0; block < kMostBlocks; ++block) {
      if (block < blocks) total += read(variable, block);
    }
    return total;
  }

  int blocks;
  int rank;
};

// The largest logit, the first token that has it, and the smallest logit. NaN counts as
// infinity.
struct alignas(16) Extremes {
  __device__ Extremes of_warp() const {
    const float top = warp_reduce(largest, Max());
    return {top, __reduce_min_sync(kWholeWarp, largest == top ? token : INT32_MAX),
            -warp_reduce(-smallest, Max())};
  }

  float largest;
  int token;
  float smallest;
};

// Where a target falls when sizes are laid end to end.
struct Place {
  int index;
  uint64_t rest;  // How far into that size.
  uint64_t size;
};

__device__ uint64_t running_sum(uint64_t size) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const uint64_t before = __shfl_up_sync(kWholeWarp, size, distance);
    if (threadIdx.x % 32 >= distance) size += before;
  }
  return size;
}

// Each lane of the warp has a size, which ends at `end`. A target past them all gives the last.
__device__ Place place_in_warp(uint64_t size, uint64_t end, uint64_t target) {
  const int lane = min(__popc(__ballot_sync(kWholeWarp, end <= target)), 31);
  return {lane, target - __shfl_sync(kWholeWarp, end - size, lane),
          __shfl_sync(kWholeWarp, size, lane)};
}

struct Histogram {
  // Shared memory has no atomic addition of 64 bits, so this one carries by hand.
  __device__ void add(int bin, uint32_t amount) {
    auto* words = reinterpret_cast<uint32_t*>(bins + bin);
    if (atomicAdd(words, amount) > ~amount) atomicAdd(words + 1, 1U);
  }

  // Adds up the team's histograms, and finds the bin that holds target_of(their total). Its size is
  // 0 only if the total is. Each thread must be able to see the final value of its own bin.
  template <class TargetOf>
  __device__ __forceinline__ Place search(const Team& team, TargetOf target_of) {
    const uint64_t sum = warp_reduce(bins[threadIdx.x], Sum());
    if (threadIdx.x % 32 == 0) warp_sums[threadIdx.x / 32] = sum;
    team.sync();
    if (threadIdx.x < 32) {
      const uint64_t coarse = team.sum(warp_sums[threadIdx.x]);
      const uint64_t end = running_sum(coarse);
      const uint64_t total = __shfl_sync(kWholeWarp, end, 31);
      const uint64_t target = target_of(total);
      const Place warp = place_in_warp(coarse, end, target < total ? target : total - 1);
      const uint64_t fine = team.sum(bins[32 * warp.index + threadIdx.x]);
      const Place bin = place_in_warp(fine, running_sum(fine), warp.rest);
      if (threadIdx.x == 0) found = {32 * warp.index + bin.index, bin.rest, bin.size};
    }
    __syncthreads();
    return found;
  }

  uint64_t bins[kThreads];
  uint64_t warp_sums[kThreads / 32];
  Place found;
};

struct Shared {
  Extremes of_warps[kThreads / 32];
  Extremes of_block;
  // They take turns, because other blocks may read one until the next search's barrier.
  Histogram histograms[2];
};

__device__ uint32_t mass_at(float depth) {
  return __float2uint_rn(ptx::exp2(depth * (-1 / kOctave)) * 0x1p31F);
}

// The tokens that a draw keeps: those above this depth, and those at it up to the last one.
struct Cut {
  uint32_t depth;
  int last_token;
};

// kFours says that four logits of a row can be loaded at once.
template <class T, bool kFours>
class RowSampler {
 public:
  __device__ RowSampler(const Team& team, const Rows& logits, int64_t row, Shared& shared)
      : team_(team),
        shared_(shared),
        data_(static_cast<const T*>(logits.data) + row * logits.strides[0]),
        step_(logits.step),
        vocab_(static_cast<int>(logits.width)) {}

  // The result is valid in the first warp of the team's first block.
  __device__ __forceinline__ int sample(const SampleRow& draw) {
    const bool takes_best = is_greedy(draw.options);
    const float temperature = draw.options.temperature;
    const float min_p = draw.options.min_p;
    const int64_t top_k = draw.options.top_k;
    const float top_p = draw.options.top_p;
    const float uniform = draw.uniform;
    const Extremes extremes = find_extremes();
    largest_ = extremes.largest;
    if (takes_best || isinf(largest_)) return extremes.token;

    depth_scale_ = fminf(kOctave * 1.442695041F / temperature, FLT_MAX);
    const float lowest = fminf(depth_of(extremes.smallest), -kOctave * log2f(min_p));
    cut_ = {lowest < 0x1p31F ? static_cast<uint32_t>(lowest) : kDeepest, INT32_MAX};
    if (top_k > 0 && top_k < vocab_) {
      narrow_cut</*kCounting=*/true>([=](uint64_t) { return top_k - 1; });
    }
    if (top_p < 1) {
      narrow_cut</*kCounting=*/false>([=](uint64_t total) {
        return __double2ull_ru(fmax(top_p * static_cast<double>(total), 1.0)) - 1;
      });
    }
    const int token = draw_kept(uniform);
    return token >= 0 ? token : extremes.token;
  }

  __device__ DrawFailure failure() const { return failure_with(largest_); }

 private:
  // Tokens past the end of the row have NaN.
  __device__ __forceinline__ Run<4> load(int first) const {
    Run<4> run{NAN, NAN, NAN, NAN};
    if constexpr (kFours) {
      if (first < vocab_) run = load_run<4>(Floats{data_, kDTypeOf<T>, 1}, 0, first);
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (first + i < vocab_) run.values[i] = static_cast<float>(data_[(first + i) * step_]);
      }
    }
    return run;
  }

  // Calls body(token, logit) for the thread's tokens in order, with several loads in flight.
  template <class Body>
  __device__ __forceinline__ void for_own(Body body) const {
    constexpr int kBatch = kFours ? 4 : 2;
    const int stride = team_.blocks * kTileTokens;
#pragma unroll 1
    for (int first = team_.rank * kTileTokens + 4 * threadIdx.x; first < vocab_;
         first += kBatch * stride) {
      Run<4> runs[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) runs[i] = load(first + i * stride);
#pragma unroll
      for (int i = 0; i < 4 * kBatch; ++i) {
        body(first + i / 4 * stride + i % 4, runs[i / 4].values[i % 4]);
      }
    }
  }

  // The depth from which a token is no longer kept.
  __device__ float end_for(int token) const {
    return token <= cut_.last_token ? __uint2float_ru(cut_.depth + 1) : __uint2float_ru(cut_.depth);
  }

  // Calls body(token, depth) for the thread's kept tokens whose depths, rounded down, lie in
  // [low, high]. A cut seldom falls among ties, so the usual loop does not look at the ids.
  template <class Body>
  __device__ __forceinline__ void for_depths(uint32_t low, uint32_t high, Body body) const {
    const float begin = __uint2float_ru(low);
    const float end = __uint2float_ru(high + 1);
    if (depth_of(own_largest_) >= end) return;
    const auto visit = [&](auto is_kept) {
      for_own([&](int token, float logit) {
        const float depth = depth_of(logit);
        if (depth >= begin && depth < end && is_kept(token, depth)) body(token, depth);
      });
    };
    if (cut_.last_token == INT32_MAX) return visit([](int, float) { return true; });
    visit([&](int token, float depth) { return depth < end_for(token); });
  }

  // A depth of NaN lies in no range, so its token is never drawn.
  __device__ float depth_of(float logit) const { return __fmul_rn(largest_ - logit, depth_scale_); }

  __device__ __forceinline__ Extremes find_extremes() {
    Extremes own{-INFINITY, 0, INFINITY};
    for_own([&](int token, float logit) {
      if (isnan(logit) && token < vocab_) logit = INFINITY;
      if (logit > own.largest) own.token = token;
      own.largest = fmaxf(own.largest, logit);
      own.smallest = fminf(own.smallest, logit);
    });
    own_largest_ = own.largest;
    own = own.of_warp();
    if (threadIdx.x % 32 == 0) shared_.of_warps[threadIdx.x / 32] = own;
    __syncthreads();
    if (threadIdx.x < 32) {
      own = shared_.of_warps[threadIdx.x].of_warp();
      if (threadIdx.x == 0) shared_.of_block = own;
    }
    team_.sync();
    return team_.read(shared_.of_block, threadIdx.x & (team_.blocks - 1)).of_warp();
  }

  __device__ Histogram& next_histogram() { return shared_.histograms[searches_++ % 2]; }

  // Of the kept tokens, keeps only the fewest whose count (or mass, if not kCounting) exceeds
  // target_of(that of them all).
  template <bool kCounting, class TargetOf>
  __device__ __forceinline__ void narrow_cut(TargetOf target_of) {
    // The undecided tokens have depths in [low, high]. Among ties, they have ids in that range, and
    // all have the depth `tied`.
    uint32_t low = 0;
    uint32_t high = cut_.depth;
    bool among_ties = false;
    uint32_t tied = 0;
    uint64_t rest = 0;
#pragma unroll 1
    for (bool is_first = true;; is_first = false) {
      static_assert(kThreads == 1 << 10);
      const int shift = max(32 - 10 - __clz(static_cast<int>(high - low)), 0);
      Histogram& histogram = next_histogram();
      histogram.bins[threadIdx.x] = 0;
      __syncthreads();
      const auto add = [&](uint32_t offset, float depth) {
        if constexpr (kCounting) {
          atomicAdd(reinterpret_cast<uint32_t*>(histogram.bins + (offset >> shift)), 1U);
        } else {
          histogram.add(static_cast<int>(offset >> shift), mass_at(depth));
        }
      };
      if (among_ties) {
        for_depths(tied, tied, [&](int token, float depth) {
          if (token - low <= high - low) add(token - low, depth);
        });
      } else {
        for_depths(low, high,
                   [&](int, float depth) { add(static_cast<uint32_t>(depth) - low, depth); });
      }
      __syncthreads();
      const Place place = histogram.search(
          team_, [&](uint64_t total) -> uint64_t { return is_first ? target_of(total) : rest; });
      if (place.size == 0) break;
      low += static_cast<uint32_t>(place.index) << shift;
      high = min(high, low + (1U << shift) - 1);
      rest = place.rest;
      // The search ends early if even the lightest token of the bin is needed. The fast exponential
      // is not quite monotonic, so the least mass is taken a little low.
      const auto deepest = static_cast<float>(among_ties ? tied : high);
      if (rest + (kCounting ? 1 : mass_at(deepest + 0x1p12F)) >= place.size) break;
      if (low < high) continue;
      if (among_ties) break;
      among_ties = true;
      tied = low;
      low = 0;
      high = vocab_ - 1;
    }
    const Cut cut = among_ties ? Cut{tied, static_cast<int>(high)} : Cut{high, INT32_MAX};
    if (cut.depth < cut_.depth || cut.last_token < cut_.last_token) cut_ = cut;
  }

  // Returns the token at which the running sum of the masses passes its share of their total, or -1
  // if there is no mass.
  __device__ __forceinline__ int draw_kept(float uniform) {
    uint64_t own = 0;
    for_depths(0, cut_.depth, [&](int, float depth) { own += mass_at(depth); });
    Histogram& histogram = next_histogram();
    histogram.bins[threadIdx.x] = own;
    const Place thread = histogram.search(team_, [=](uint64_t total) {
      return __double2ull_rd(uniform * static_cast<double>(total));
    });
    if (thread.size == 0 || team_.rank > 0 || threadIdx.x >= 32) return -1;

    // Each lane takes that thread's tokens in one tile.
    uint64_t rest = thread.rest;
    for (int start = 4 * thread.index; start < vocab_; start += 32 * kTileTokens) {
      const int first = start + static_cast<int>(threadIdx.x) * kTileTokens;
      const Run<4> run = load(first);
      uint64_t sums[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float depth = depth_of(run.values[i]);
        sums[i] = (i > 0 ? sums[i - 1] : 0) + (depth < end_for(first + i) ? mass_at(depth) : 0);
      }
      const Place tile = place_in_warp(sums[3], running_sum(sums[3]), rest);
      if (tile.rest < tile.size) {
        const int passed = (sums[0] <= tile.rest) + (sums[1] <= tile.rest) + (sums[2] <= tile.rest);
        return start + tile.index * kTileTokens + __shfl_sync(kWholeWarp, passed, tile.index);
      }
      rest = tile.rest - tile.size;
    }
    return -1;
  }

  Team team_;
  Shared& shared_;
  const T* data_;
  int64_t step_;
  int vocab_;
  int searches_ = 0;
  float largest_ = 0;
  float own_largest_ = 0;
  float depth_scale_ = 0;
  Cut cut_{};
};

template <class T, bool kFours = false>
__global__ void __launch_bounds__(kThreads, 1)
    sample_rows(const __grid_constant__ Arguments arguments) {
  __shared__ Shared shared;
  const SampleParams& params = arguments.params;
  const Team team{arguments.blocks, static_cast<int>(blockIdx.x) % arguments.blocks};
  ptx::let_next_kernel_start();
  ptx::prefetch_arguments(arguments);
  ptx::wait_for_previous_kernel();
  for (int64_t row = blockIdx.x / team.blocks; row < params.logits.count;
       row += gridDim.x / team.blocks) {
    RowSampler<T, kFours> sampler(team, params.logits, row, shared);
    const int token = sampler.sample(params.rows[row]);
    if (team.rank == 0 && threadIdx.x == 0) {
      const DrawFailure failure = sampler.failure();
      const bool is_token = params.failures != nullptr || failure == DrawFailure::kNone;
      params.tokens[row * params.token_stride] = is_token ? token : -1;
      if (params.failures != nullptr) params.failures[row] = failure;
    }
    team.sync();  // A block's shared memory must last until the others have read it.
  }
}

constexpr int kFillThreads = 128;

__global__ void __launch_bounds__(kFillThreads)
    fill_rows(const __grid_constant__ SampleRowsParams params) {
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  for (int64_t row = blockIdx.x * kFillThreads + threadIdx.x; row < params.count;
       row += int64_t{gridDim.x} * kFillThreads) {
    params.fill(row, [row](const Floats& array) { return load_float(array, row * array.step); });
  }
}

// A large team ends a row soonest, but with many rows small ones lose less time to barriers.
int team_blocks(const Rows& logits, const DeviceFacts& facts) {
  if (facts.target != Target::kSm90) return 1;
  int blocks = kMostBlocks;
  // A cluster must lie within one GPC, so large ones cannot use every SM.
  while (blocks > 2 && logits.count * blocks > facts.multiprocessors * 3 / 4) blocks /= 2;
  while (blocks > ceil_div(logits.width, kTileTokens)) blocks /= 2;
  return blocks;
}

}  // namespace

void fill_sample_rows(const Gpu& gpu, const SampleRowsParams& params) {
  launch(gpu, fill_rows, {blocks_for(params.count, kFillThreads), kFillThreads, 0, true}, params);
}

void sample(const Gpu& gpu, const SampleParams& params) {
  const Rows& logits = params.logits;
  const int blocks = team_blocks(logits, gpu.facts);
  const Grid grid{.blocks = blocks_for(logits.count, 1) * blocks,
                  .threads = kThreads,
                  .early_start = true,
                  .cluster_blocks = static_cast<unsigned>(blocks)};
  const auto kernel = logits.dtype == DType::kF32 && takes_fours(logits)
                          ? sample_rows<float, true>
                          : visit_float(logits.dtype, []<class T>(T) { return &sample_rows<T>; });
  launch(gpu, kernel, grid, Arguments{params, blocks});
}

}  // namespace trine::cuda
