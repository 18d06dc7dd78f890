// A thread moves one unit of K and the same unit of V: 16 bytes where all four tensors allow it,
// else one element.
#include "cuda/device/floats.cuh"
#include "cuda/launches.h"

namespace trine::cuda {
namespace {

constexpr int kThreads = 256;

struct Arguments {
  CacheWriteParams params;
  unsigned* errors;
};

template <bool kVectors>
__device__ void move(const Heads& source, int64_t from, const Heads& cache, int64_t to) {
  visit_float(source.dtype, [&]<class T>(T) {
    const T* value = static_cast<const T*>(source.data) + from;
    if constexpr (kVectors) {
      *reinterpret_cast<uint4*>(static_cast<T*>(cache.data) + to) =
          __ldg(reinterpret_cast<const uint4*>(value));
    } else if (cache.dtype == source.dtype) {
      static_cast<T*>(cache.data)[to] = *value;
    } else {
      store_float(cache, to, static_cast<float>(*value));
    }
  });
}

template <bool kVectors>
__global__ void __launch_bounds__(kThreads)
    write_cache(const __grid_constant__ Arguments arguments) {
  const CacheWriteParams& params = arguments.params;
  const int lanes = !kVectors ? 1 : params.k.dtype == DType::kF32 ? 4 : 8;
  const int64_t units = params.dim / lanes;
  const int64_t count = params.tokens * params.kv_heads * units;
  for (int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x; index < count;
       index += int64_t{gridDim.x} * kThreads) {
    const int64_t channel = index % units * lanes;
    const int64_t head = index / units % params.kv_heads;
    const int64_t token = index / units / params.kv_heads;
    const int64_t slot = params.slots.at(token);
    if (slot < 0) continue;
    if (slot >= params.pages * params.page_size) {
      atomicOr(arguments.errors, kBadSlot);
      continue;
    }
    const int64_t page = slot / params.page_size;
    const int64_t offset = slot % params.page_size;
    move<kVectors>(params.k, params.k.offset(0, token, head) + channel * params.k.step,
                   params.k_cache,
                   params.k_cache.offset(page, offset, head) + channel * params.k_cache.step);
    move<kVectors>(params.v, params.v.offset(0, token, head) + channel * params.v.step,
                   params.v_cache,
                   params.v_cache.offset(page, offset, head) + channel * params.v_cache.step);
  }
}

}  // namespace

void cache_write(const Gpu& gpu, const CacheWriteParams& params) {
  bool vectors = gpu.facts.target != Target::kGeneral && params.k.dtype == params.k_cache.dtype;
  for (const Heads& view : {params.k, params.v, params.k_cache, params.v_cache}) {
    vectors = vectors && is_vectorizable(view, params.dim, 16);
  }
  const int64_t lanes = vectors ? 16 / size_of(params.k.dtype) : 1;
  launch(gpu, vectors ? write_cache<true> : write_cache<false>,
         {blocks_for(params.tokens * params.kv_heads * params.dim / lanes, kThreads), kThreads},
         Arguments{params, gpu.errors});
}

}  // namespace trine::cuda
