// One kernel for RoPE, the optional RMSNorm of each head of q and k before it, and the write to the
// KV cache. q is rotated in place, k is rotated into the cache, and v is copied there.
//
// A block takes eight heads of one token, and sixteen lanes take one head of q, k or v. Channel i
// rotates with channel i + dim / 2, so a lane holds the same channels of both halves of its head.
#include "cuda/device/reduce.cuh"
#include "cuda/device/runs.cuh"
#include "cuda/launches.h"
#include "cuda/ptx/launch.cuh"

namespace trine::cuda {
namespace {

constexpr int kLanes = 16;
constexpr int kBlockHeads = 8;

struct Arguments {
  RopeParams params;
  unsigned* errors;
};

// A lane holds kRounds vectors of kRun channels from each half. q, k and v must be consecutive
// heads of one tensor, of type T.
template <class T, int kRun, int kRounds>
__global__ void __launch_bounds__(kLanes* kBlockHeads)
    rotate(const __grid_constant__ Arguments arguments) {
  ptx::let_next_kernel_start();
  const RopeParams& params = arguments.params;
  const CacheWriteParams& cache = params.cache;
  const int half = static_cast<int>(cache.dim / 2);
  const int kv_heads = static_cast<int>(cache.kv_heads);
  const int head = blockIdx.y * kBlockHeads + threadIdx.x / kLanes;
  // Heads of q are negative here. Those of k count from 0, and those of v follow them.
  const int kv_head = head - static_cast<int>(params.heads);
  const bool turns = kv_head < kv_heads;
  const NormParams& norm = kv_head < 0 ? params.q_norm : params.k_norm;
  const bool normed = turns && norm.weight.data != nullptr;
  Heads x = params.q;
  x.dtype = kDTypeOf<T>;
  Rows angles = params.angles;
  angles.dtype = DType::kF32;
  const int64_t token = blockIdx.x;
  const int64_t from = x.offset(0, token, head);
  const auto channel_of = [](int round) { return (round * kLanes + threadIdx.x % kLanes) * kRun; };
  const auto takes = [&](int round) { return channel_of(round) < half && kv_head < 2 * kv_heads; };
  ptx::wait_for_previous_kernel();

  Run<kRun> values[kRounds][2] = {};
  Run<kRun> turn[kRounds][2];  // Cosines and sines.
#pragma unroll
  for (int i = 0; i < 2 * kRounds; ++i) {
    if (!takes(i / 2)) continue;
    const int channel = channel_of(i / 2) + i % 2 * half;
    values[i / 2][i % 2] = load_run<kRun>(x, from, channel);
    turn[i / 2][i % 2] = load_run<kRun>(angles, token * angles.strides[0], channel);
  }
  const int64_t slot = cache.slots.at(token);

  float gain = 1;
  if (__any_sync(kWholeWarp, normed)) {
    float squares = 0;
#pragma unroll
    for (int i = 0; i < 2 * kRounds * kRun; ++i) {
      const float value = values[i / kRun / 2][i / kRun % 2].values[i % kRun];
      squares += value * value;
    }
    gain = rsqrtf(warp_reduce<kLanes>(squares, Sum()) / (2 * half) + norm.epsilon);
  }

  const Heads& target = kv_head < 0 ? params.q : turns ? cache.k_cache : cache.v_cache;
  int64_t to = from;
  if (kv_head >= 0) {
    if (slot >= cache.pages * cache.page_size) atomicOr(arguments.errors, kBadSlot);
    if (slot < 0 || slot >= cache.pages * cache.page_size) return;
    to = target.offset(slot / cache.page_size, slot % cache.page_size,
                       turns ? kv_head : kv_head - kv_heads);
  }
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    if (!takes(round)) continue;
    auto& [low, high] = values[round];
    if (normed) {
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        const Run<kRun> weights = load_run<kRun>(norm.weight, 0, channel_of(round) + side * half);
#pragma unroll
        for (int i = 0; i < kRun; ++i) values[round][side].values[i] *= gain * weights.values[i];
      }
    }
#pragma unroll
    for (int i = 0; i < kRun && turns; ++i) {
      const float first = low.values[i];
      low.values[i] = first * turn[round][0].values[i] - high.values[i] * turn[round][1].values[i];
      high.values[i] = high.values[i] * turn[round][0].values[i] + first * turn[round][1].values[i];
    }
    store_run(target, to, channel_of(round), low);
    store_run(target, to, channel_of(round) + half, high);
  }
}

}  // namespace

void rope(const Gpu& gpu, const RopeParams& params) {
  const CacheWriteParams& cache = params.cache;
  bool fours = takes_fours(params.angles) && takes_fours(params.q_norm.weight) &&
               takes_fours(params.k_norm.weight);
  for (const Heads& view : {params.q, cache.k_cache, cache.v_cache}) {
    fours = fours && is_vectorizable(view, cache.dim / 2, 4 * size_of(view.dtype));
  }
  const dim3 blocks(static_cast<unsigned>(cache.tokens),
                    blocks_for(params.heads + 2 * cache.kv_heads, kBlockHeads));
  visit_float(params.q.dtype, [&]<class T>(T) {
    const auto kernel = !fours             ? rotate<T, 1, 8>
                        : cache.dim <= 128 ? rotate<T, 4, 1>
                                           : rotate<T, 4, 2>;
    launch(gpu, kernel, {blocks, kLanes * kBlockHeads, 0, true}, Arguments{params, gpu.errors});
  });
}

}  // namespace trine::cuda
