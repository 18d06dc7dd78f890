#include <cmath>

#include "ops/decoder_ops.h"

namespace trine {

NormParams checked_norm(OpCheck& check, const char* name, const std::optional<RmsNorm>& norm,
                        int64_t width) {
  if (!norm) return {};
  check.floats(name, norm->weight);
  check.shape(name, norm->weight, {width}, "[width]");
  return {floats_of(norm->weight), norm->epsilon};
}

void rms_norm(const Launcher& to, const Tensor& x, const Tensor& weight, const Tensor& out,
              const RmsNormOptions& options) {
  constexpr const char* kAxes = "[..., width]";
  constexpr uint64_t kXOrResidual = 0b101;
  const auto& [eps, residual, sum] = options;
  OpCheck check("rms_norm", to.device());
  check.floats("x", x);
  check.floats("weight", weight);
  if (x.rank() == 0) check.fail("x must be ", kAxes, ", got a scalar");
  check.shape("weight", weight, {x.size(x.rank() - 1)}, "[width]");
  if (!std::isfinite(eps) || eps < 0) check.fail("eps must be finite and at least 0, got ", eps);
  if (residual.has_value() != sum.has_value()) check.fail("a residual and its sum go together");
  RmsNormParams params{rows_of(x), {}, floats_of(weight), eps};
  if (residual && sum) {
    check.floats("residual", *residual);
    check.shape("residual", *residual, x.shape(), kAxes);
    check.shape("sum", *sum, x.shape(), kAxes);
    check.float_output("sum", *sum, kXOrResidual);
    params.residual = rows_of(*residual);
    params.sum = rows_of(*sum);
  }
  check.shape("out", out, x.shape(), kAxes);
  check.float_output("out", out, kXOrResidual);
  if (out.elements() == 0) return;
  params.out = rows_of(out);
  to.launch({params});
}

void rms_norm(const Context& context, const Tensor& x, const Tensor& weight, const Tensor& out,
              const RmsNormOptions& options) {
  rms_norm(Launcher(context), x, weight, out, options);
}

}  // namespace trine
