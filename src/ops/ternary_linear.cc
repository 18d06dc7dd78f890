#include "core/check.h"
#include "ops/decoder_ops.h"
#include "ops/packed_weight.h"
#include "runtime/backend.h"
#include "trine/ternary.h"

namespace trine {
namespace {

// Everything that the size of the scratch depends on.
PackedLinearParams input_params(const OpCheck& check, const Tensor& x, const TernaryWeight& weight,
                                const TernaryLinearOptions& options) {
  const WeightPanels& panels = detail::PackedWeight::of(weight).panels;
  if (x.rank() == 0 || x.size(x.rank() - 1) != panels.columns) {
    check.fail("x must be [..., K] with K = ", panels.columns, ", got shape ", x.shape());
  }
  PackedLinearParams params;
  params.x = rows_of(x);
  params.weight = panels;
  params.int8 = options.activations == Activations::kInt8;
  if (params.x.count > int64_t{1} << 30) {
    check.fail("x must have at most 2^30 rows, got ", params.x.count);
  }
  return params;
}

// Checks and declares the arguments that follow x.
PackedLinearParams checked_params(OpCheck& check, const Context& context, const Tensor& x,
                                  const TernaryWeight& weight, const Tensor& out,
                                  const TernaryLinearOptions& options) {
  if (weight.device() != context.device()) {
    check.fail("the weight must be on ", context.device(), ", got ", weight.device());
  }
  PackedLinearParams params = input_params(check, x, weight, options);
  if (options.bias) {
    check.floats("bias", *options.bias);
    check.shape("bias", *options.bias, {params.weight.rows}, "[N]");
    params.bias = floats_of(*options.bias);
  }
  Dims shape = x.shape();
  shape[x.rank() - 1] = params.weight.rows;
  check.shape("out", out, shape, "[..., N]");
  check.float_output("out", out);
  params.out = rows_of(out);
  return params;
}

void launch(const Launcher& to, OpCheck& check, const PackedLinearParams& params, Scratch scratch) {
  const size_t needed = Backend::of(to.context()).linear().packed_linear_scratch(params);
  to.launch({params, check.scratch(scratch, needed)});
}

}  // namespace

void plain_ternary_linear(const Launcher& to, const Tensor& x, const TernaryWeight& weight,
                          const Tensor& out, Scratch scratch, const TernaryLinearOptions& options) {
  OpCheck check("ternary_linear", to.device());
  check.floats("x", x);
  const PackedLinearParams params = checked_params(check, to.context(), x, weight, out, options);
  if (out.elements() > 0) launch(to, check, params, scratch);
}

bool try_fused_linear(const Launcher& to, const Tensor& x, const TernaryWeight& weight,
                      const Tensor& out, Scratch scratch, const TernaryLinearOptions& options,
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
                    const Tensor& out, Scratch scratch, const TernaryLinearOptions& options) {
  plain_ternary_linear(context, x, weight, out, scratch, options);
}

size_t ternary_linear_scratch(const Context& context, const Tensor& x, const TernaryWeight& weight,
                              const TernaryLinearOptions& options) {
  const OpCheck check("ternary_linear", context.device());
  const PackedLinearParams params = input_params(check, x, weight, options);
  return with_alignment_slack(Backend::of(context).linear().packed_linear_scratch(params));
}

}  // namespace trine
