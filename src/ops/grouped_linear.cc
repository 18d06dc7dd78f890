#include "ops/expert_ops.h"
#include "ops/linear_checks.h"
#include "runtime/backend.h"

namespace trine {
namespace {

constexpr const char* kOp = "grouped_linear";

// Everything that the size of the scratch depends on.
GroupedLinearParams input_params(const OpCheck& check, const Tensor& x,
                                 const StackedWeight& weights,
                                 const GroupedLinearOptions& options) {
  const int64_t columns = weights.shape()[2];
  check.rank("x", x, 2, "[M, K]");
  check_linear_input(check, x, {weights.rows, columns});
  GroupedLinearParams params;
  params.experts = static_cast<int>(weights.experts);
  params.layer.x = rows_of(x);
  params.layer.int8 = options.activations == Activations::kInt8;
  WeightPanels& first = params.layer.weight;
  if (const auto* packed = std::get_if<PackedWeight>(&weights.matrix)) {
    first = packed->panels;
    first.padded_rows /= weights.experts;
  } else {
    if (params.layer.int8) {
      check.fail("int8 activations need ternary or integer weights, got dense ones");
    }
    const Tensor& floats = weights.memory().view;
    params.dense_type = floats.dtype();
    first = {.data = static_cast<const uint8_t*>(floats.data()),
             .columns = columns,
             .padded_rows = weights.rows,
             .padded_columns = columns,
             .group_columns = columns,
             .bits = kDenseBits};
  }
  first.rows = weights.rows;
  return params;
}

}  // namespace

void grouped_linear(const Launcher& to, const Tensor& x, const StackedWeight& weights,
                    const Tensor& starts, const Tensor& out, Scratch scratch,
                    const GroupedLinearOptions& options) {
  OpCheck check(kOp, to.device());
  check.floats("x", x);
  if (const Device device = weights.memory().view.device(); device != to.device()) {
    check.fail("the weights must be on ", to.device(), ", got ", device);
  }
  GroupedLinearParams params = input_params(check, x, weights, options);
  check.indices("starts", starts);
  check.shape("starts", starts, {weights.experts + 1}, "[E + 1]");
  check.shape("out", out, {x.size(0), weights.rows}, "[M, N]");
  check.float_output("out", out);
  if (out.elements() == 0) return;

  params.starts = indices_of(starts);
  params.layer.out = rows_of(out);
  params.layer.order = to.order();
  const size_t needed = Backend::of(to.context()).experts().grouped_linear_scratch(params);
  to.launch({params, check.scratch(scratch, needed)});
}

size_t grouped_linear_scratch(const Context& context, const Tensor& x, const StackedWeight& weights,
                              const GroupedLinearOptions& options) {
  const GroupedLinearParams params = input_params({kOp, context.device()}, x, weights, options);
  return with_alignment_slack(Backend::of(context).experts().grouped_linear_scratch(params));
}

void grouped_linear(const Context& context, const Tensor& x, const WeightStack& weights,
                    const Tensor& starts, const Tensor& out, Scratch scratch,
                    const GroupedLinearOptions& options) {
  grouped_linear(context, x, StackedWeight::of(weights), starts, out, scratch, options);
}

size_t grouped_linear_scratch(const Context& context, const Tensor& x, const WeightStack& weights,
                              const GroupedLinearOptions& options) {
  return grouped_linear_scratch(context, x, StackedWeight::of(weights), options);
}

}  // namespace trine
