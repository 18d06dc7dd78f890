#include "ops/decoder_ops.h"

#include "core/backend.h"
#include "core/check.h"

namespace trine {
namespace {

constexpr const char* kRowAxes = "[count, width]";

size_t sample_bytes(const Tensor& logits) { return logits.elements() * sizeof(float); }

}  // namespace

void embedding(const Context& context, const Tensor& table, const Tensor& ids, const Tensor& out) {
  OpCheck check("embedding", context.device());
  check.floats("table", table);
  check.indices("ids", ids);
  check.rank("table", table, 2, "[vocab, width]");
  check.rank("ids", ids, 1, "[count]");
  check.shape("out", out, {ids.size(0), table.size(1)}, kRowAxes);
  check.float_output("out", out);
  if (out.elements() == 0) return;
  Backend::of(context).embedding({rows_of(table), rows_of(out), indices_of(ids)});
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
                 const Tensor& out) {
  OpCheck check("rope_angles", context.device());
  check.indices("positions", positions);
  check.typed("frequencies", frequencies, DType::kF32);
  check.rank("positions", positions, 1, "[tokens]");
  check.rank("frequencies", frequencies, 1, "[dim / 2]");
  check.shape("out", out, {positions.size(0), 2 * frequencies.size(0)}, "[tokens, dim]");
  check.typed_output("out", out, DType::kF32);
  if (out.elements() == 0) return;
  Backend::of(context).rope_angles({indices_of(positions), floats_of(frequencies), rows_of(out)});
}

void rope(const Context& context, const Tensor& angles, const Tensor& x) {
  OpCheck check("rope", context.device());
  check.typed("angles", angles, DType::kF32);
  check.rank("x", x, 3, "[tokens, heads, dim]");
  if (x.size(2) % 2 != 0 || x.size(2) > kMaxHeadDim) {
    check.fail("dim must be even and at most ", kMaxHeadDim, ", got ", x.size(2));
  }
  check.shape("angles", angles, {x.size(0), x.size(2)}, "[tokens, dim]");
  check.float_output("x", x);
  if (x.elements() == 0) return;
  Backend::of(context).rope({heads_of(x), rows_of(angles), x.size(1)});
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
