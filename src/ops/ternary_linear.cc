#include "core/check.h"
#include "ops/packed_weight.h"
#include "runtime/backend.h"
#include "trine/ternary.h"

namespace trine {
namespace {

// Everything that the size of the scratch depends on.
TernaryLinearParams input_params(const OpCheck& check, const Tensor& x, const TernaryWeight& weight,
                                 const TernaryLinearOptions& options) {
  const TritPanels& panels = detail::PackedWeight::of(weight).panels;
  if (x.rank() == 0 || x.size(x.rank() - 1) != panels.columns) {
    check.fail("x must be [..., K] with K = ", panels.columns, ", got shape ", x.shape());
  }
  TernaryLinearParams params;
  params.x = rows_of(x);
  params.weight = panels;
  params.int8 = options.activations == Activations::kInt8;
  if (params.x.count > int64_t{1} << 30) {
    check.fail("x must have at most 2^30 rows, got ", params.x.count);
  }
  return params;
}

}  // namespace

TernaryLinearParams ternary_linear_params(OpCheck& check, const Context& context, const Tensor& x,
                                          const TernaryWeight& weight, const Tensor& out,
                                          const TernaryLinearOptions& options) {
  if (weight.device() != context.device()) {
    check.fail("the weight must be on ", context.device(), ", got ", weight.device());
  }
  TernaryLinearParams params = input_params(check, x, weight, options);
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

void ternary_linear(const Context& context, const Tensor& x, const TernaryWeight& weight,
                    const Tensor& out, Scratch scratch, const TernaryLinearOptions& options) {
  OpCheck check("ternary_linear", context.device());
  check.floats("x", x);
  const TernaryLinearParams params = ternary_linear_params(check, context, x, weight, out, options);
  if (out.elements() == 0) return;
  Backend& backend = Backend::of(context);
  backend.ternary_linear(params, check.scratch(scratch, backend.ternary_linear_scratch(params)));
}

size_t ternary_linear_scratch(const Context& context, const Tensor& x, const TernaryWeight& weight,
                              const TernaryLinearOptions& options) {
  const OpCheck check("ternary_linear", context.device());
  return with_alignment_slack(
      Backend::of(context).ternary_linear_scratch(input_params(check, x, weight, options)));
}

}  // namespace trine
