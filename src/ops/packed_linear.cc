// The linear layer on ternary and integer weights.
#include "core/check.h"
#include "ops/decoder_ops.h"
#include "ops/linear_checks.h"
#include "ops/packed_weight.h"
#include "runtime/backend.h"
#include "trine/linear.h"

namespace trine {
namespace {

// Everything that the size of the scratch depends on.
PackedLinearParams input_params(const OpCheck& check, const Tensor& x, const PackedWeight& weight,
                                const LinearOptions& options) {
  check_linear_input(check, x, weight.shape());
  PackedLinearParams params;
  params.x = rows_of(x);
  params.weight = weight.panels;
  params.int8 = options.activations == Activations::kInt8;
  return params;
}

// Checks and declares the arguments that follow x.
PackedLinearParams checked_params(OpCheck& check, const Context& context, const Tensor& x,
                                  const PackedWeight& weight, const Tensor& out,
                                  const LinearOptions& options) {
  if (weight.device() != context.device()) {
    check.fail("the weight must be on ", context.device(), ", got ", weight.device());
  }
  PackedLinearParams params = input_params(check, x, weight, options);
  check_linear_output(check, x, weight.shape(), options.bias, out);
  if (options.bias) params.bias = floats_of(*options.bias);
  params.out = rows_of(out);
  return params;
}

void launch(const Launcher& to, OpCheck& check, const PackedLinearParams& params, Scratch scratch) {
  const size_t needed = Backend::of(to.context()).linear().packed_linear_scratch(params);
  to.launch({params, check.scratch(scratch, needed)});
}

}  // namespace

void packed_linear(const char* op, const Launcher& to, const Tensor& x, const PackedWeight& weight,
                   const Tensor& out, Scratch scratch, const LinearOptions& options) {
  OpCheck check(op, to.device());
  check.floats("x", x);
  const PackedLinearParams params = checked_params(check, to.context(), x, weight, out, options);
  if (out.elements() > 0) launch(to, check, params, scratch);
}

size_t packed_linear_scratch(const char* op, const Context& context, const Tensor& x,
                             const PackedWeight& weight, const LinearOptions& options) {
  const PackedLinearParams params = input_params({op, context.device()}, x, weight, options);
  return with_alignment_slack(Backend::of(context).linear().packed_linear_scratch(params));
}

bool try_fused_linear(const Launcher& to, const Tensor& x, const PackedWeight& weight,
                      const Tensor& out, Scratch scratch, const LinearOptions& options,
                      const LinearFusion& fusion) {
  OpCheck check("fused_linear", to.device());
  check.floats("x", x);
  check.rank("x", x, 2, "[M, K]");
  const int64_t width = weight.shape()[1];
  check.shape("x", x, {x.size(0), fusion.gate ? 2 * width : width},
              fusion.gate ? "[M, 2K]" : "[M, K]");
  const NormParams norm = checked_norm(check, "norm", fusion.norm, width);
  PackedLinearParams params =
      checked_params(check, to.context(), x.slice(1, 0, width), weight, out, options);
  params.fusion = {norm, fusion.gate.has_value(), fusion.gate.value_or(Gate::kSilu),
                   fusion.accumulate};
  if (out.elements() == 0 || !Backend::of(to.context()).linear().can_fuse(params)) return false;
  launch(to, check, params, scratch);
  return true;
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
