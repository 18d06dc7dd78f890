// The linear layer on ternary and integer weights.
#include "core/check.h"
#include "core/overlap.h"
#include "ops/decoder_ops.h"
#include "ops/linear_checks.h"
#include "ops/packed_weight.h"
#include "runtime/backend.h"
#include "trine/linear.h"

namespace trine {
namespace {

// Everything that the size of the scratch depends on.
PackedLinearParams input_params(const OpCheck& check, const Tensor& x, const WeightPanels& weight,
                                const LinearOptions& options) {
  check_linear_input(check, x, {weight.rows, weight.columns});
  PackedLinearParams params;
  params.x = rows_of(x);
  params.weight = weight;
  params.int8 = options.activations == Activations::kInt8;
  return params;
}

const WeightPanels& checked_panels(const OpCheck& check, const Launcher& to,
                                   const PackedWeight& weight) {
  if (weight.device() != to.device()) {
    check.fail("the weight must be on ", to.device(), ", got ", weight.device());
  }
  return weight.panels;
}

// Checks and declares the arguments that follow x.
PackedLinearParams checked_params(OpCheck& check, const Launcher& to, const Tensor& x,
                                  const WeightPanels& weight, const Tensor& out,
                                  const LinearOptions& options) {
  PackedLinearParams params = input_params(check, x, weight, options);
  check_linear_output(check, x, {weight.rows, weight.columns}, options.bias, out);
  params.order = to.order();
  if (options.bias) params.bias = floats_of(*options.bias);
  params.out = rows_of(out);
  return params;
}

void launch(const Launcher& to, OpCheck& check, const PackedLinearParams& params, Scratch scratch) {
  const size_t needed = Backend::of(to.context()).linear().packed_linear_scratch(params);
  to.launch({params, check.scratch(scratch, needed)});
}

bool try_fused(OpCheck& check, const Launcher& to, const Tensor& x, const WeightPanels& weight,
               const Tensor& out, Scratch scratch, const LinearOptions& options,
               const LinearFusion& fusion) {
  check.floats("x", x);
  check.rank("x", x, 2, "[M, K]");
  const int64_t width = weight.columns;
  check.shape("x", x, {x.size(0), fusion.gate ? 2 * width : width},
              fusion.gate ? "[M, 2K]" : "[M, K]");
  const NormParams norm = checked_norm(check, "norm", fusion.norm, width);
  PackedLinearParams params = checked_params(check, to, x.slice(1, 0, width), weight, out, options);
  params.fused = true;
  params.fusion = {norm, fusion.gate.has_value(), fusion.gate.value_or(Gate::kSilu),
                   fusion.accumulate, fusion.dtype.value_or(x.dtype())};
  if (out.elements() == 0 || !Backend::of(to.context()).linear().can_fuse(params)) return false;
  launch(to, check, params, scratch);
  return true;
}

}  // namespace

void packed_linear(const char* op, const Launcher& to, const Tensor& x, const PackedWeight& weight,
                   const Tensor& out, Scratch scratch, const LinearOptions& options) {
  OpCheck check(op, to.device());
  check.floats("x", x);
  const PackedLinearParams params =
      checked_params(check, to, x, checked_panels(check, to, weight), out, options);
  if (out.elements() > 0) launch(to, check, params, scratch);
}

size_t packed_linear_scratch(const char* op, const Context& context, const Tensor& x,
                             const PackedWeight& weight, const LinearOptions& options) {
  const PackedLinearParams params = input_params({op, context.device()}, x, weight.panels, options);
  return with_alignment_slack(Backend::of(context).linear().packed_linear_scratch(params));
}

bool try_fused_linear(const Launcher& to, const Tensor& x, const PackedWeight& weight,
                      const Tensor& out, Scratch scratch, const LinearOptions& options,
                      const LinearFusion& fusion) {
  OpCheck check("fused_linear", to.device());
  return try_fused(check, to, x, checked_panels(check, to, weight), out, scratch, options, fusion);
}

bool try_fused_linear(const Launcher& to, const Tensor& x, const Tensor& weight, const Tensor& out,
                      const std::optional<Tensor>& bias, const LinearFusion& fusion) {
  OpCheck check("fused_linear", to.device());
  check.floats("weight", weight);
  check.rank("weight", weight, 2, "[N, K]");
  const int64_t columns = weight.size(1);
  if (weight.dtype() == DType::kF32 || columns == 0 || !is_dense(weight)) return false;
  const WeightPanels rows{.data = static_cast<const uint8_t*>(weight.data()),
                          .rows = weight.size(0),
                          .columns = columns,
                          .padded_rows = weight.size(0),
                          .padded_columns = columns,
                          .group_columns = columns,
                          .bits = kDenseBits};
  LinearFusion typed = fusion;
  typed.dtype = weight.dtype();
  return try_fused(check, to, x, rows, out, {}, {.bias = bias}, typed);
}

void ternary_linear(const Context& context, const Tensor& x, const TernaryWeight& weight,
                    const Tensor& out, Scratch scratch, const LinearOptions& options) {
  packed_linear("ternary_linear", context, x, PackedWeight::of(weight), out, scratch, options);
}

size_t ternary_linear_scratch(const Context& context, const Tensor& x, const TernaryWeight& weight,
                              const LinearOptions& options) {
  return packed_linear_scratch("ternary_linear", context, x, PackedWeight::of(weight), options);
}

void linear(const Context& context, const Tensor& x, const TernaryWeight& weight, const Tensor& out,
            Scratch scratch, const LinearOptions& options) {
  packed_linear("linear", context, x, PackedWeight::of(weight), out, scratch, options);
}

size_t linear_scratch(const Context& context, const Tensor& x, const TernaryWeight& weight,
                      const LinearOptions& options) {
  return packed_linear_scratch("linear", context, x, PackedWeight::of(weight), options);
}

void linear(const Context& context, const Tensor& x, const IntWeight& weight, const Tensor& out,
            Scratch scratch, const LinearOptions& options) {
  packed_linear("linear", context, x, PackedWeight::of(weight), out, scratch, options);
}

size_t linear_scratch(const Context& context, const Tensor& x, const IntWeight& weight,
                      const LinearOptions& options) {
  return packed_linear_scratch("linear", context, x, PackedWeight::of(weight), options);
}

}  // namespace trine
