#include "trine/attention.h"

#include <algorithm>
#include <cmath>

#include "core/backend.h"
#include "core/check.h"

namespace trine {
namespace {

int checked_dim(const OpCheck& check, const Tensor& q) {
  if (q.rank() < 3) check.fail("q must be [..., tokens, heads, dim], got shape ", q.shape());
  const int64_t dim = q.size(q.rank() - 1);
  if (dim < 1 || dim > kMaxHeadDim) {
    check.fail("dim, the last axis of q, must be from 1 to ", kMaxHeadDim, ", got ", dim);
  }
  return static_cast<int>(dim);
}

int checked_length(const OpCheck& check, const char* what, int64_t length) {
  if (length > kMaxAttentionLength) check.fail(what, " must be at most 2^30, got ", length);
  return static_cast<int>(length);
}

// What the two ops share, once q, k and v are known to be floats of matching shapes.
AttentionParams common_params(OpCheck& check, const Tensor& q, const Tensor& k, const Tensor& v,
                              const Tensor& out, std::optional<float> scale) {
  const int dim = checked_dim(check, q);
  const int64_t heads = q.size(q.rank() - 2);
  const int64_t kv_heads = k.size(2);
  if (kv_heads == 0 || heads % kv_heads != 0) {
    check.fail("the heads of q must be a multiple of the KV heads, got ", heads, " and ", kv_heads);
  }
  if (scale && !std::isfinite(*scale)) check.fail("scale must be finite, got ", *scale);
  checked_length(check, "queries times heads", q.elements() / dim);
  check.shape("out", out, q.shape(), "the shape of q");
  check.float_output("out", out);

  AttentionParams params;
  params.q = heads_of(q);
  params.k = heads_of(k);
  params.v = heads_of(v);
  params.out = heads_of(out);
  params.kv_heads = static_cast<int>(kv_heads);
  params.group = static_cast<int>(heads / kv_heads);
  params.dim = dim;
  params.pages = k.size(0);
  params.page_size = checked_length(check, "axis 1 of the keys", k.size(1));
  params.scale = scale.value_or(static_cast<float>(1 / std::sqrt(dim)));
  return params;
}

void run(const Context& context, OpCheck& check, const AttentionParams& params, Scratch scratch) {
  Backend& backend = Backend::of(context);
  backend.attention(params, check.scratch(scratch, backend.attention_scratch(params.dim)));
}

}  // namespace

void paged_attention(const Context& context, const Tensor& q, const Tensor& k_cache,
                     const Tensor& v_cache, const Tensor& page_table, const Tensor& seq_lens,
                     const Tensor& out, Scratch scratch, const PagedAttentionOptions& options) {
  constexpr const char* kCacheAxes = "[pages, page_size, kv_heads, dim]";
  OpCheck check("paged_attention", context.device());
  check.floats("q", q);
  check.floats("k_cache", k_cache);
  check.typed("v_cache", v_cache, k_cache.dtype());
  check.indices("page_table", page_table);
  check.indices("seq_lens", seq_lens);
  check.rank("q", q, 3, "[tokens, heads, dim]");
  check.rank("k_cache", k_cache, 4, kCacheAxes);
  check.rank("page_table", page_table, 2, "[seqs, max_pages]");
  check.shape("k_cache", k_cache, {k_cache.size(0), k_cache.size(1), k_cache.size(2), q.size(2)},
              kCacheAxes);
  check.shape("v_cache", v_cache, k_cache.shape(), kCacheAxes);
  const int64_t seqs = page_table.size(0);
  check.shape("seq_lens", seq_lens, {seqs}, "[seqs]");
  if (options.q_starts) {
    check.indices("q_starts", *options.q_starts);
    check.shape("q_starts", *options.q_starts, {seqs + 1}, "[seqs + 1]");
  } else if (q.size(0) != seqs) {
    check.fail("without q_starts, q must have one row for each of the ", seqs, " sequences, got ",
               q.size(0));
  }

  AttentionParams params = common_params(check, q, k_cache, v_cache, out, options.scale);
  if (out.elements() == 0) return;
  params.paged = true;
  params.causal = options.causal;
  params.page_table = indices_of(page_table);
  params.seq_lens = indices_of(seq_lens);
  checked_length(check, "sequences times heads", seqs * q.size(1));
  params.seqs = static_cast<int>(seqs);
  const int64_t max_pages = std::min(page_table.size(1), kMaxAttentionLength);
  params.max_keys = static_cast<int>(std::min(max_pages * params.page_size, kMaxAttentionLength));
  if (options.q_starts) {
    params.q_starts = indices_of(*options.q_starts);
    params.queries = static_cast<int>(q.size(0));
  } else {
    params.queries = 1;
    params.q.outer_stride = params.q.token_stride;
    params.out.outer_stride = params.out.token_stride;
  }
  run(context, check, params, scratch);
}

void attention(const Context& context, const Tensor& q, const Tensor& k, const Tensor& v,
               const Tensor& out, Scratch scratch, const AttentionOptions& options) {
  constexpr const char* kKeyAxes = "[batch, keys, kv_heads, dim]";
  OpCheck check("attention", context.device());
  check.floats("q", q);
  check.floats("k", k);
  check.typed("v", v, k.dtype());
  check.rank("q", q, 4, "[batch, queries, heads, dim]");
  check.rank("k", k, 4, kKeyAxes);
  check.shape("k", k, {q.size(0), k.size(1), k.size(2), q.size(3)}, kKeyAxes);
  check.shape("v", v, k.shape(), kKeyAxes);

  AttentionParams params = common_params(check, q, k, v, out, options.scale);
  if (out.elements() == 0) return;
  params.causal = options.causal;
  params.seqs = static_cast<int>(q.size(0));
  params.queries = static_cast<int>(q.size(1));
  params.max_keys = params.page_size;
  run(context, check, params, scratch);
}

size_t attention_scratch(const Context& context, const Tensor& q) {
  const int dim = checked_dim(OpCheck("attention", context.device()), q);
  return with_alignment_slack(Backend::of(context).attention_scratch(dim));
}

}  // namespace trine
