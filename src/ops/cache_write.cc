#include "ops/cache_checks.h"
#include "runtime/backend.h"
#include "trine/attention.h"

namespace trine {

void cache_write(const Context& context, const Tensor& k, const Tensor& v, const Tensor& k_cache,
                 const Tensor& v_cache, const Tensor& slots, const CacheWriteOptions& options) {
  OpCheck check("cache_write", context.device());
  check.floats("k", k);
  check.typed("v", v, k.dtype());
  check.indices("slots", slots);
  check.rank("k", k, 3, "[tokens, kv_heads, dim]");
  check_cache(check, k_cache);
  check.shape("v_cache", v_cache, with_dim_of(k_cache, v_cache), kCacheAxes);
  check.shape("k", k, {k.size(0), k_cache.size(2), k_cache.size(3)}, "[tokens, kv_heads, dim]");
  check.shape("v", v, with_dim_of(k, v_cache), "[tokens, kv_heads, dim]");
  const bool is_shorter = slots.rank() == 1 && slots.size(0) < k.size(0);
  if (!is_shorter || !options.padded) {
    check.shape("slots", slots, {k.size(0)},
                is_shorter ? "[tokens] unless padded is set" : "[tokens]");
  }
  const HeadScales k_scale = checked_scales(check, "k_scale", options.k_scale, k_cache);
  const HeadScales v_scale = checked_scales(check, "v_scale", options.v_scale, k_cache);
  check.typed_output("k_cache", k_cache, k_cache.dtype());
  check.typed_output("v_cache", v_cache, k_cache.dtype());
  if (slots.elements() == 0 || k.elements() + v.elements() == 0) return;

  CacheWriteParams params = cache_write_params(k, v, k_cache, v_cache, slots);
  params.k_scale = k_scale;
  params.v_scale = v_scale;
  Backend::of(context).attention().cache_write(params);
}

}  // namespace trine
