// Writes new keys and values to their slots in the paged KV cache, converted to the cache's type.
//
// A thread moves one unit of K and the same unit of V, as far as each has channels. A unit is 16
// bytes of the source if its rows are aligned for that, and otherwise one element. So that stores
// coalesce, consecutive threads go along whichever of the cache's channels and tokens lie closer
// together in memory.
#include <algorithm>

#include "cuda/attention/plan.h"
#include "cuda/device/floats.cuh"
#include "cuda/launches.h"
#include "cuda/ptx/launch.cuh"

namespace trine::cuda {
namespace {

constexpr int kThreads = 256;

struct Arguments {
  CacheWriteParams params;
  int token_shift;  // The log2 of the number of tokens that consecutive threads go along.
  bool vector_caches;
  bool checks_scales;
  unsigned* errors;
};

template <class To, class From, int kLanes>
__device__ __forceinline__ void store(const Vector<From, kLanes>& unit, float scale,
                                      const Heads& cache, int64_t offset, bool as_vector) {
  Vector<To, kLanes> result;
#pragma unroll
  for (int i = 0; i < kLanes; ++i) {
    if constexpr (std::is_same_v<To, From>) {
      result.lanes[i] = unit.lanes[i];
    } else {
      const auto value = static_cast<float>(unit.lanes[i]);
      result.lanes[i] = To(sizeof(To) == 1 ? value / scale : value);
    }
  }
  To* to = static_cast<To*>(cache.data) + offset;
  if constexpr (kLanes > 1) {
    if (as_vector) {
      // Store whole words through an intrinsic. Otherwise the compiler merges this branch with the
      // one below, and both use narrow stores.
      constexpr int kBytes = alignof(Vector<To, kLanes>);
      using Word =
          std::conditional_t<kBytes == 16, uint4, std::conditional_t<kBytes == 8, uint2, unsigned>>;
      constexpr int kWords = sizeof(result) / sizeof(Word);
      const auto words = bits_as<Vector<Word, kWords>>(result);
#pragma unroll
      for (int i = 0; i < kWords; ++i) __stwb(reinterpret_cast<Word*>(to) + i, words.lanes[i]);
      return;
    }
  }
#pragma unroll
  for (int i = 0; i < kLanes; ++i) to[i * cache.step] = result.lanes[i];
}

template <class To, class From, int kLanes>
__global__ void __launch_bounds__(kThreads)
    write_cache(const __grid_constant__ Arguments arguments) {
  const CacheWriteParams& params = arguments.params;
  const int64_t units = max(params.dim, params.value_dim) / kLanes;
  const int run = 1 << arguments.token_shift;
  const int64_t count = round_up(params.tokens, run) * params.kv_heads * units;
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  for (int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x; index < count;
       index += int64_t{gridDim.x} * kThreads) {
    const int64_t outer = index >> arguments.token_shift;
    const int64_t channel = outer % units * kLanes;
    const int64_t head = outer / units % params.kv_heads;
    const int64_t token = outer / units / params.kv_heads * run + (index & (run - 1));
    if (token >= params.tokens) continue;
    const auto load = [&](const Heads& view, int64_t dim) {
      return *reinterpret_cast<const Vector<From, kLanes>*>(static_cast<const From*>(view.data) +
                                                            view.offset(0, token, head) +
                                                            min(channel, dim - kLanes) * view.step);
    };
    const auto k = load(params.k, params.dim);
    const auto v = load(params.v, params.value_dim);
    const int64_t slot = params.slots.at(token);
    const float k_scale = params.k_scale.at(head);
    const float v_scale = params.v_scale.at(head);
    if (arguments.checks_scales && (k_scale != 1 || v_scale != 1)) {
      atomicOr(arguments.errors, kBadWriteScale);
      continue;
    }
    if (slot < 0) continue;
    if (slot >= params.pages * params.page_size) {
      atomicOr(arguments.errors, kBadSlot);
      continue;
    }
    const auto place = [&](const Heads& cache) {
      return cache.offset(slot / params.page_size, slot % params.page_size, head) +
             channel * cache.step;
    };
    if (channel < params.dim) {
      store<To>(k, k_scale, params.k_cache, place(params.k_cache), arguments.vector_caches);
    }
    if (channel < params.value_dim) {
      store<To>(v, v_scale, params.v_cache, place(params.v_cache), arguments.vector_caches);
    }
  }
}

}  // namespace

void cache_write(const Gpu& gpu, const CacheWriteParams& params) {
  const auto both_vectorizable = [&](const Heads& k, const Heads& v, int64_t bytes) {
    return is_vectorizable(k, params.dim, bytes) && is_vectorizable(v, params.value_dim, bytes);
  };
  const bool vectors =
      gpu.facts.target != Target::kGeneral && both_vectorizable(params.k, params.v, 16);
  const int64_t lanes = vectors ? 16 / size_of(params.k.dtype) : 1;
  const Heads& cache = params.k_cache;
  const Arguments arguments{
      .params = params,
      .token_shift = cache.tokens_innermost() && params.tokens >= 16 ? 4 : 0,
      .vector_caches = both_vectorizable(cache, params.v_cache, lanes * size_of(cache.dtype)),
      .checks_scales = has_unchecked_scales(params, cache.dtype),
      .errors = gpu.errors};
  const Grid grid{
      blocks_for(params.tokens * params.kv_heads * std::max(params.dim, params.value_dim) / lanes,
                 kThreads),
      kThreads, 0, true};
  visit_float(params.k.dtype, [&]<class From>(From) {
    visit_cached(cache.dtype, [&]<class To>(To) {
      launch(gpu, vectors ? write_cache<To, From, 16 / sizeof(From)> : write_cache<To, From, 1>,
             grid, arguments);
    });
  });
}

}  // namespace trine::cuda
