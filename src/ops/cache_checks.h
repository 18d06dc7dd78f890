// Checks that the ops on a paged cache share.
#pragma once

#include "core/check.h"
#include "core/params.h"
#include "trine/attention.h"

namespace trine {

inline constexpr const char* kCacheAxes = "[pages, page_size, kv_heads, dim]";

// The type and shape of both caches. It does not declare them.
void check_caches(const OpCheck& check, const Tensor& k_cache, const Tensor& v_cache);

// Declares the scale as an input if it is a tensor.
HeadScales checked_scales(OpCheck& check, const char* name, const CacheScale& scale,
                          const Tensor& cache);

}  // namespace trine
