#include "ops/decoder_ops.h"

namespace trine {

NormParams checked_norm(OpCheck& check, const char* name, const std::optional<RmsNorm>& norm,
                        int64_t width) {
  if (!norm) return {};
  check.floats(name, norm->weight);
  check.shape(name, norm->weight, {width}, "[width]");
  return {floats_of(norm->weight), norm->epsilon};
}

void rms_norm(const Launcher& to, const Tensor& x, const Tensor& weight, float epsilon,
              const Tensor& out) {
  OpCheck check("rms_norm", to.device());
  check.floats("x", x);
  check.floats("weight", weight);
  check.rank("x", x, 2, kRowAxes);
  check.shape("weight", weight, {x.size(1)}, "[width]");
  check.shape("out", out, x.shape(), kRowAxes);
  check.float_output("out", out);
  if (out.elements() == 0) return;
  to.launch({RmsNormParams{rows_of(x), rows_of(out), floats_of(weight), epsilon}});
}

}  // namespace trine
