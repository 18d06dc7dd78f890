#include "ops/decoder_ops.h"
#include "runtime/backend.h"

namespace trine {

void dense_linear(const Launcher& to, const Tensor& x, const std::vector<Tensor>& weights,
                  const Tensor& out, Scratch scratch) {
  OpCheck check("dense_linear", to.device());
  check.floats("x", x);
  check.rank("x", x, 2, "[M, K]");
  int64_t rows = 0;
  for (const Tensor& weight : weights) {
    check.floats("weight", weight);
    check.rank("weight", weight, 2, "[N, K]");
    check.shape("x", x, {x.size(0), weight.size(1)}, "[M, K]");
    if (rows_of(weight).step != 1 || weight.size(1) == 0) {
      check.fail("the rows of the weight must be contiguous and not empty, got shape ",
                 weight.shape(), " with strides ", weight.strides());
    }
    rows += weight.size(0);
  }
  check.shape("out", out, {x.size(0), rows}, "[M, N]");
  check.float_output("out", out);
  if (out.elements() == 0) return;

  JoinedDenseParams params;
  int64_t column = 0;
  for (const Tensor& weight : weights) {
    const Tensor columns = out.slice(1, column, column + weight.size(0));
    if (weight.size(0) > 0)
      params.parts.push_back({rows_of(x), rows_of(weight), rows_of(columns), to.order()});
    column += weight.size(0);
  }
  const size_t needed = Backend::of(to.context()).linear().dense_linear_scratch(rows_of(x));
  to.launch({std::move(params), check.scratch(scratch, needed)});
}

size_t dense_linear_scratch(const Context& context, const Tensor& x) {
  OpCheck("dense_linear", context.device()).rank("x", x, 2, "[M, K]");
  return with_alignment_slack(Backend::of(context).linear().dense_linear_scratch(rows_of(x)));
}

}  // namespace trine
