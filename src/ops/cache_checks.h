// Argument checks that the ops on a paged KV cache share.
#pragma once

#include "core/check.h"
#include "core/params.h"
#include "trine/attention.h"

namespace trine {

inline constexpr const char* kCacheAxes = "[pages, page_size, kv_heads, dim]";

// The shape of `tensor`, with the last axis of `other` in place of its own, if both have one.
Dims with_dim_of(const Tensor& tensor, const Tensor& other);

// Checks the dtype and rank of k_cache. It does not declare the cache to `check`, because some ops
// read it and others write it.
void check_cache(const OpCheck& check, const Tensor& k_cache);

// Checks the scale of an fp8 cache. If the scale is a tensor, it is declared to `check` as an
// input, and its values are left for the back end to check.
HeadScales checked_scales(OpCheck& check, const char* name, const CacheScale& scale,
                          const Tensor& cache);

// Builds the parameters from arguments that are already checked. Both scales are left at 1.
CacheWriteParams cache_write_params(const Tensor& k, const Tensor& v, const Tensor& k_cache,
                                    const Tensor& v_cache, const Tensor& slots);

}  // namespace trine
