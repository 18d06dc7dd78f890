#include "ops/cache_checks.h"

#include <cmath>

#include "core/floats.h"

namespace trine {

Dims with_dim_of(const Tensor& tensor, const Tensor& other) {
  if (tensor.rank() == 0 || other.rank() == 0) return tensor.shape();
  Dims shape(std::span(tensor.shape().begin(), tensor.shape().end() - 1));
  shape.push_back(other.size(other.rank() - 1));
  return shape;
}

void check_cache(const OpCheck& check, const Tensor& k_cache) {
  if (!is_float(k_cache.dtype()) && k_cache.dtype() != DType::kF8E4M3) {
    check.fail<Error::Kind::kType>("k_cache must be f32, f16, bf16 or ", DType::kF8E4M3, ", got ",
                                   k_cache.dtype());
  }
  check.rank("k_cache", k_cache, 4, kCacheAxes);
}

HeadScales checked_scales(OpCheck& check, const char* name, const CacheScale& scale,
                          const Tensor& cache) {
  if (const auto* number = std::get_if<float>(&scale)) {
    if (cache.dtype() != DType::kF8E4M3 && *number != 1) {
      check.fail(name, " is only for an fp8 cache, got a cache of ", cache.dtype());
    }
    if (!std::isfinite(*number) || *number <= 0) {
      check.fail(name, " must be positive and finite, got ", *number);
    }
    return {.number = *number};
  }
  const auto& tensor = std::get<Tensor>(scale);
  check.typed(name, tensor, DType::kF32);
  if (tensor.rank() > 0) check.shape(name, tensor, {cache.size(2)}, "[] or [kv_heads]");
  return {.data = static_cast<const float*>(tensor.data()),
          .step = tensor.rank() > 0 ? tensor.stride(0) : 0};
}

CacheWriteParams cache_write_params(const Tensor& k, const Tensor& v, const Tensor& k_cache,
                                    const Tensor& v_cache, const Tensor& slots) {
  return {.k = heads_of(k),
          .v = heads_of(v),
          .k_cache = heads_of(k_cache),
          .v_cache = heads_of(v_cache),
          .slots = indices_of(slots),
          .k_scale = {},
          .v_scale = {},
          .tokens = slots.size(0),
          .pages = k_cache.size(0),
          .page_size = k_cache.size(1),
          .kv_heads = k.size(1),
          .dim = k.size(2),
          .value_dim = v.size(2)};
}

}  // namespace trine
