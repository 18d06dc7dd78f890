// A task copies the keys and values of one token.
#include <cstring>

#include "core/parallel.h"
#include "cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/cache_write.cc"
#include <hwy/foreach_target.h>

#include "cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace trine::cpu::HWY_NAMESPACE {

void write_token(const CacheWriteParams& params, const Heads& source, const Heads& cache,
                 int64_t token, int64_t slot) {
  visit_float(source.dtype, [&]<class From>(From) HWY_ATTR {
    visit_float(cache.dtype, [&]<class To>(To) HWY_ATTR {
      for (int64_t head = 0; head < params.kv_heads; ++head) {
        const From* from = static_cast<const From*>(source.data) + source.offset(0, token, head);
        To* to = static_cast<To*>(cache.data) +
                 cache.offset(slot / params.page_size, slot % params.page_size, head);
        if constexpr (!std::is_same_v<From, To>) {
          convert(from, source.step, params.dim, to, cache.step);
        } else if (source.step == 1 && cache.step == 1) {
          std::memcpy(to, from, params.dim * sizeof(To));
        } else {
          for (int64_t i = 0; i < params.dim; ++i) to[i * cache.step] = from[i * source.step];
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
  const int threads = threads_for(cpu.threads, params.tokens * params.kv_heads * params.dim);
  parallel_for(threads, params.tokens, [&](int64_t token, int) {
    const int64_t slot = params.slots.at(token);
    if (slot < 0) return;
    write(params, params.k, params.k_cache, token, slot);
    write(params, params.v, params.v_cache, token, slot);
  });
}

}  // namespace trine::cpu
#endif
