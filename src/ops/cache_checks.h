// Checks that the ops on a paged cache share.
#pragma once

#include "core/check.h"
#include "core/params.h"
#include "trine/attention.h"

namespace trine {

inline constexpr const char* kCacheAxes = "[pages, page_size, kv_heads, dim]";

// Checks the type and rank of k_cache, and does not declare it.
void check_cache(const OpCheck& check, const Tensor& k_cache);

// Declares the scale as an input if it is a tensor.
HeadScales checked_scales(OpCheck& check, const char* name, const CacheScale& scale,
                          const Tensor& cache);

// From checked arguments, with scales of 1.
CacheWriteParams cache_write_params(const Tensor& k, const Tensor& v, const Tensor& k_cache,
                                    const Tensor& v_cache, const Tensor& slots);

}  // namespace trine
