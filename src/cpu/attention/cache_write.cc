// Writes new keys and values into a paged KV cache, converting them to its dtype. Each task copies
// all the heads of one token to that token's slot. The cache may have any strides.
#include <cstring>

#include "cpu/kernels.h"
#include "runtime/parallel.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/attention/cache_write.cc"
#include <hwy/foreach_target.h>

#include "cpu/simd/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace trine::cpu::HWY_NAMESPACE {
namespace {

// Converts with SIMD even when the cache's channels are strided, and then scatters the lanes. Only
// fp8 is divided by the scale.
template <class From, class To>
HWY_INLINE void convert_row(const From* from, int64_t from_step, int64_t count, float scale, To* to,
                            int64_t to_step) {
  constexpr bool kScaled = std::is_same_v<To, F8>;
  int64_t i = 0;
  for (; from_step == 1 && i + kLanes <= count; i += kLanes) {
    const Vector values = kScaled ? hn::Div(load(from + i), splat(scale)) : load(from + i);
    if (to_step == 1) {
      store(values, to + i);
    } else {
      To lanes[kLanes];
      store(values, lanes);
      for (int64_t lane = 0; lane < kLanes; ++lane) to[(i + lane) * to_step] = lanes[lane];
    }
  }
  for (; i < count; ++i) {
    const auto value = static_cast<float>(from[i * from_step]);
    to[i * to_step] = To(kScaled ? value / scale : value);
  }
}

}  // namespace

void write_token(const CacheWriteParams& params, const Heads& source, const Heads& cache,
                 const HeadScales& scales, int64_t dim, int64_t token, int64_t slot) {
  const int64_t place = cache.offset(slot / params.page_size, slot % params.page_size, 0);
  visit_float(source.dtype, [&]<class From>(From) HWY_ATTR {
    visit_cached(cache.dtype, [&]<class To>(To) HWY_ATTR {
      for (int64_t head = 0; head < params.kv_heads; ++head) {
        const From* from = static_cast<const From*>(source.data) + source.offset(0, token, head);
        To* to = static_cast<To*>(cache.data) + place + head * cache.head_stride;
        if constexpr (!std::is_same_v<From, To>) {
          convert_row(from, source.step, dim, scales.at(head), to, cache.step);
        } else if (source.step == 1 && cache.step == 1) {
          std::memcpy(to, from, dim * sizeof(To));
        } else {
          for (int64_t i = 0; i < dim; ++i) to[i * cache.step] = from[i * source.step];
        }
      }
    });
  });
}

}  // namespace trine::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace trine::cpu {

void cache_write(const Cpu& cpu, const CacheWriteParams& params) {
  const auto write = TRINE_FOR_TARGET(cpu, write_token);
  // Nearly every line that is written misses the caches.
  const int threads = threads_for(cpu.threads, 16 * params.tokens * params.kv_heads * params.dim);
  parallel_for(threads, params.tokens, [&](int64_t token, int) {
    const int64_t slot = params.slots.at(token);
    if (slot < 0) return;
    write(params, params.k, params.k_cache, params.k_scale, params.dim, token, slot);
    write(params, params.v, params.v_cache, params.v_scale, params.value_dim, token, slot);
  });
}

}  // namespace trine::cpu
#endif
