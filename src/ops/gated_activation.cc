#include "ops/decoder_ops.h"

namespace trine {

void gated_activation(const Launcher& to, Gate kind, const Tensor& gate, const Tensor& up,
                      const Tensor& out) {
  OpCheck check("gated_activation", to.device());
  check.floats("gate", gate);
  check.floats("up", up);
  check.rank("gate", gate, 2, kRowAxes);
  check.shape("up", up, gate.shape(), kRowAxes);
  check.shape("out", out, gate.shape(), kRowAxes);
  check.float_output("out", out);
  if (out.elements() == 0) return;
  to.launch({GatedParams{rows_of(gate), rows_of(up), rows_of(out), kind}});
}

}  // namespace trine
