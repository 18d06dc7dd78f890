#include "ops/decoder_ops.h"

#include "ops/cache_checks.h"
#include "ops/packed_weight.h"
#include "runtime/backend.h"

namespace trine {
namespace {

constexpr const char* kRowAxes = "[count, width]";

size_t sample_bytes(const Tensor& logits) { return logits.elements() * sizeof(float); }

NormParams checked_norm(OpCheck& check, const char* name, const std::optional<RmsNorm>& norm,
                        int64_t width) {
  if (!norm) return {};
  check.floats(name, norm->weight);
  check.shape(name, norm->weight, {width}, "[width]");
  return {floats_of(norm->weight), norm->epsilon};
}

void check_lookup(OpCheck& check, int64_t width, const Tensor& ids, const Tensor& out) {
  check.indices("ids", ids);
  check.rank("ids", ids, 1, "[count]");
  check.shape("out", out, {ids.size(0), width}, kRowAxes);
  check.float_output("out", out);
}

}  // namespace

bool try_fused_linear(const Context& context, const Tensor& x, const TernaryWeight& weight,
                      const Tensor& out, Scratch scratch, const TernaryLinearOptions& options,
                      const LinearFusion& fusion) {
  OpCheck check("fused_linear", context.device());
  check.floats("x", x);
  check.rank("x", x, 2, "[M, K]");
  const int64_t width = weight.shape()[1];
  check.shape("x", x, {x.size(0), fusion.gate ? 2 * width : width},
              fusion.gate ? "[M, 2K]" : "[M, K]");
  const NormParams norm = checked_norm(check, "norm", fusion.norm, width);
  TernaryLinearParams params =
      ternary_linear_params(check, context, x.slice(1, 0, width), weight, out, options);
  params.fusion = {norm, fusion.gate.has_value(), fusion.gate.value_or(Gate::kSilu),
                   fusion.accumulate};
  Backend& backend = Backend::of(context);
  if (out.elements() == 0 || !backend.can_fuse(params)) return false;
  backend.ternary_linear(params, check.scratch(scratch, backend.ternary_linear_scratch(params)));
  return true;
}

void embedding(const Context& context, const Tensor& table, const Tensor& ids, const Tensor& out) {
  OpCheck check("embedding", context.device());
  check.floats("table", table);
  check.rank("table", table, 2, "[vocab, width]");
  check_lookup(check, table.size(1), ids, out);
  if (out.elements() == 0) return;
  Backend::of(context).embedding({rows_of(table), rows_of(out), indices_of(ids)});
}

void embedding(const Context& context, const TernaryWeight& table, const Tensor& ids,
               const Tensor& out) {
  OpCheck check("embedding", context.device());
  if (table.device() != context.device()) {
    check.fail("the table must be on ", context.device(), ", got ", table.device());
  }
  check_lookup(check, table.shape()[1], ids, out);
  if (out.elements() == 0) return;
  Backend::of(context).ternary_embedding(
      {detail::PackedWeight::of(table).panels, rows_of(out), indices_of(ids)});
}

void rms_norm(const Context& context, const Tensor& x, const Tensor& weight, float epsilon,
              const Tensor& out) {
  OpCheck check("rms_norm", context.device());
  check.floats("x", x);
  check.floats("weight", weight);
  check.rank("x", x, 2, kRowAxes);
  check.shape("weight", weight, {x.size(1)}, "[width]");
  check.shape("out", out, x.shape(), kRowAxes);
  check.float_output("out", out);
  if (out.elements() == 0) return;
  Backend::of(context).rms_norm({rows_of(x), rows_of(out), floats_of(weight), epsilon});
}

void accumulate(const Context& context, const Tensor& addend, const Tensor& sum) {
  OpCheck check("accumulate", context.device());
  check.floats("addend", addend);
  check.rank("sum", sum, 2, kRowAxes);
  check.shape("addend", addend, addend.rank() == 1 ? Dims{sum.size(1)} : sum.shape(), kRowAxes);
  check.float_output("sum", sum);
  if (sum.elements() == 0) return;
  // A lone row has a row stride of 0, which repeats it.
  Backend::of(context).accumulate({rows_of(addend), rows_of(sum)});
}

void gated_activation(const Context& context, Gate kind, const Tensor& gate, const Tensor& up,
                      const Tensor& out) {
  OpCheck check("gated_activation", context.device());
  check.floats("gate", gate);
  check.floats("up", up);
  check.rank("gate", gate, 2, kRowAxes);
  check.shape("up", up, gate.shape(), kRowAxes);
  check.shape("out", out, gate.shape(), kRowAxes);
  check.float_output("out", out);
  if (out.elements() == 0) return;
  Backend::of(context).gated_activation({rows_of(gate), rows_of(up), rows_of(out), kind});
}

void rope_angles(const Context& context, const Tensor& positions, const Tensor& frequencies,
                 const Tensor& out, float magnitude) {
  OpCheck check("rope_angles", context.device());
  check.indices("positions", positions);
  check.typed("frequencies", frequencies, DType::kF32);
  check.rank("positions", positions, 1, "[tokens]");
  check.rank("frequencies", frequencies, 1, "[dim / 2]");
  check.shape("out", out, {positions.size(0), 2 * frequencies.size(0)}, "[tokens, dim]");
  check.typed_output("out", out, DType::kF32);
  if (out.elements() == 0) return;
  Backend::of(context).rope_angles(
      {indices_of(positions), floats_of(frequencies), rows_of(out), magnitude});
}

void rope_and_cache(const Context& context, const Tensor& angles, const Tensor& qkv,
                    const Tensor& k_cache, const Tensor& v_cache, const Tensor& slots,
                    const std::optional<RmsNorm>& q_norm, const std::optional<RmsNorm>& k_norm) {
  OpCheck check("rope_and_cache", context.device());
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
  Backend::of(context).rope({heads_of(qkv), cache_write_params(k, v, k_cache, v_cache, slots),
                             rows_of(angles), for_q, for_k, heads});
}

void dense_linear(const Context& context, const Tensor& x, const Tensor& weight, const Tensor& out,
                  Scratch scratch) {
  OpCheck check("dense_linear", context.device());
  check.floats("x", x);
  check.floats("weight", weight);
  check.rank("x", x, 2, "[M, K]");
  check.rank("weight", weight, 2, "[N, K]");
  check.shape("x", x, {x.size(0), weight.size(1)}, "[M, K]");
  check.shape("out", out, {x.size(0), weight.size(0)}, "[M, N]");
  check.float_output("out", out);
  const DenseLinearParams params{rows_of(x), rows_of(weight), rows_of(out)};
  if (params.weight.step != 1 || params.weight.width == 0) {
    check.fail("the rows of the weight must be contiguous and not empty, got shape ",
               weight.shape(), " with strides ", weight.strides());
  }
  if (out.elements() == 0) return;
  Backend& backend = Backend::of(context);
  backend.dense_linear(params, check.scratch(scratch, backend.dense_linear_scratch(params)));
}

size_t dense_linear_scratch(const Context& context, const Tensor& x) {
  OpCheck("dense_linear", context.device()).rank("x", x, 2, "[M, K]");
  return with_alignment_slack(Backend::of(context).dense_linear_scratch({rows_of(x), {}, {}}));
}

void sample(const Context& context, const Tensor& logits, const Tensor& settings,
            const Tensor& tokens, Scratch scratch) {
  OpCheck check("sample", context.device());
  check.floats("logits", logits);
  check.typed("settings", settings, DType::kF32);
  check.rank("logits", logits, 2, "[count, vocab]");
  if (logits.size(1) == 0) check.fail("the vocabulary must not be empty");
  if (logits.size(1) > 1 << 30)
    check.fail("the vocabulary must be at most 2^30, got ", logits.size(1));
  check.shape("settings", settings, {logits.size(0), kSampleSettings}, "[count, settings]");
  check.shape("tokens", tokens, {logits.size(0)}, "[count]");
  check.typed_output("tokens", tokens, DType::kI32);
  if (tokens.elements() == 0) return;
  Backend::of(context).sample(
      {rows_of(logits), rows_of(settings), static_cast<int32_t*>(tokens.data()), tokens.stride(0)},
      reinterpret_cast<float*>(check.scratch(scratch, sample_bytes(logits))));
}

size_t sample_scratch(const Tensor& logits) { return with_alignment_slack(sample_bytes(logits)); }

}  // namespace trine
