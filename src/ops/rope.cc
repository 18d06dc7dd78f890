#include <utility>

#include "ops/cache_checks.h"
#include "ops/decoder_ops.h"
#include "runtime/backend.h"

namespace trine {

void rope_angles(const Launcher& to, const Tensor& positions, const Tensor& frequencies,
                 const Tensor& out, float magnitude) {
  OpCheck check("rope_angles", to.device());
  check.indices("positions", positions);
  check.typed("frequencies", frequencies, DType::kF32);
  check.rank("positions", positions, 1, "[tokens]");
  check.rank("frequencies", frequencies, 1, "[dim / 2]");
  check.shape("out", out, {positions.size(0), 2 * frequencies.size(0)}, "[tokens, dim]");
  check.typed_output("out", out, DType::kF32);
  if (out.elements() == 0) return;
  to.launch(
      {RopeAnglesParams{indices_of(positions), floats_of(frequencies), rows_of(out), magnitude}});
}

void rope_and_cache(const Launcher& to, const Tensor& angles, const Tensor& qkv,
                    const Tensor& k_cache, const Tensor& v_cache, const Tensor& slots,
                    const std::optional<RmsNorm>& q_norm, const std::optional<RmsNorm>& k_norm,
                    bool rows_read_each_other) {
  OpCheck check("rope_and_cache", to.device());
  check.typed("angles", angles, DType::kF32);
  check.indices("slots", slots);
  check.rank("qkv", qkv, 3, "[tokens, heads + 2 * kv_heads, dim]");
  check.rank("k_cache", k_cache, 4, kCacheAxes);
  const int64_t dim = qkv.size(2);
  const int64_t kv_heads = k_cache.size(2);
  const int64_t heads = qkv.size(1) - 2 * kv_heads;
  if (dim % 2 != 0 || dim > kMaxHeadDim) {
    check.fail("dim must be even and at most ", kMaxHeadDim, ", got ", dim);
  }
  if (heads < 0) check.fail("qkv must have at least ", 2 * kv_heads, " heads, got ", qkv.size(1));
  check.shape("angles", angles, {qkv.size(0), dim}, "[tokens, dim]");
  check.shape("slots", slots, {qkv.size(0)}, "[tokens]");
  check.shape("k_cache", k_cache, {k_cache.size(0), k_cache.size(1), kv_heads, dim}, kCacheAxes);
  check.shape("v_cache", v_cache, k_cache.shape(), kCacheAxes);
  const NormParams for_q = checked_norm(check, "q_norm", q_norm, dim);
  const NormParams for_k = checked_norm(check, "k_norm", k_norm, dim);
  check.float_output("qkv", qkv);
  check.float_output("k_cache", k_cache);
  check.typed_output("v_cache", v_cache, k_cache.dtype());
  if (qkv.elements() == 0) return;
  const Tensor k = qkv.slice(1, heads, heads + kv_heads);
  const Tensor v = qkv.slice(1, heads + kv_heads, qkv.size(1));
  to.launch({RopeParams{heads_of(qkv), cache_write_params(k, v, k_cache, v_cache, slots),
                        rows_of(angles), for_q, for_k, heads, rows_read_each_other}});
}

void rope(const Context& context, const Tensor& q, const Tensor& k, const Tensor& positions,
          const Tensor& frequencies, const RopeOptions& options) {
  OpCheck check("rope", context.device());
  check.indices("positions", positions);
  check.typed("frequencies", frequencies, DType::kF32);
  check.rank("frequencies", frequencies, 1, "[pairs]");
  const int64_t pairs = frequencies.size(0);
  if (pairs > kMostRotatedPairs) {
    check.fail("there may be at most ", kMostRotatedPairs, " frequencies, got ", pairs);
  }
  const bool is_batch = q.rank() == 4;
  const int heads = is_batch ? 2 : 1;
  check.rank("q", q, heads + 2, "[tokens, heads, dim] or [batch, tokens, heads, dim]");
  check.rank("k", k, heads + 2,
             is_batch ? "[batch, tokens, kv_heads, dim]" : "[tokens, kv_heads, dim]");
  for (const auto& [name, x] : {std::pair("q", &q), {"k", &k}}) {
    check.shape("positions", positions, Dims(std::span(x->shape().begin(), heads)),
                is_batch ? "the [batch, tokens] of q and k" : "the [tokens] of q and k");
    if (x->size(heads + 1) < 2 * pairs) {
      check.fail(pairs, " frequencies need ", 2 * pairs, " channels, and ", name, " has ",
                 x->size(heads + 1));
    }
    check.float_output(name, *x);
  }
  if (positions.elements() == 0 || pairs == 0) return;
  Indices places = indices_of(positions);
  if (!is_batch) places.column_stride = places.row_stride;
  Backend::of(context).decoder().rotate({heads_of(q), heads_of(k), places, floats_of(frequencies),
                                         is_batch ? q.size(0) : 1, q.size(heads - 1), q.size(heads),
                                         k.size(heads), static_cast<int>(pairs),
                                         options.interleaved});
}

}  // namespace trine
