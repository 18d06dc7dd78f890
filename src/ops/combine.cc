#include "ops/decoder_ops.h"

namespace trine {

void accumulate(const Launcher& to, const Tensor& addend, const Tensor& sum) {
  OpCheck check("accumulate", to.device());
  check.floats("addend", addend);
  check.rank("sum", sum, 2, kRowAxes);
  check.shape("addend", addend, addend.rank() == 1 ? Dims{sum.size(1)} : sum.shape(), kRowAxes);
  check.float_output("sum", sum);
  if (sum.elements() == 0) return;
  // A single row has a row stride of 0, which broadcasts it.
  to.launch({CombineParams{rows_of(sum), rows_of(addend), rows_of(sum), Combine::kAdd}});
}

void scale_columns(const Launcher& to, const Tensor& x, const Tensor& scales, const Tensor& out) {
  OpCheck check("scale_columns", to.device());
  check.floats("x", x);
  check.floats("scales", scales);
  check.rank("x", x, 2, kRowAxes);
  check.shape("scales", scales, {x.size(1)}, "[width]");
  check.shape("out", out, x.shape(), kRowAxes);
  check.float_output("out", out);
  if (out.elements() == 0) return;
  to.launch({CombineParams{rows_of(x), rows_of(scales), rows_of(out), Combine::kMultiply}});
}

}  // namespace trine
