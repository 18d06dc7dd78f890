// The checks that a linear layer makes of its tensors, whatever the format of its weight.
#pragma once

#include <cstdint>
#include <optional>

#include "core/check.h"
#include "core/views.h"

namespace trine {

// Checks the shape of x against a weight of shape [N, K].
inline void check_linear_input(const OpCheck& check, const Tensor& x, const Dims& weight) {
  if (x.rank() == 0 || x.size(x.rank() - 1) != weight[1]) {
    check.fail("x must be [..., K] with K = ", weight[1], ", got shape ", x.shape());
  }
  if (const int64_t rows = rows_of(x).count; rows > int64_t{1} << 30) {
    check.fail("x must have at most 2^30 rows, got ", rows);
  }
}

inline Dims linear_result_shape(const Tensor& x, const Dims& weight) {
  Dims shape = x.shape();
  shape[x.rank() - 1] = weight[0];
  return shape;
}

// Checks and declares the bias and the output, for an x that has passed.
inline void check_linear_output(OpCheck& check, const Tensor& x, const Dims& weight,
                                const std::optional<Tensor>& bias, const Tensor& out) {
  if (bias) {
    check.floats("bias", *bias);
    check.shape("bias", *bias, {weight[0]}, "[N]");
  }
  check.shape("out", out, linear_result_shape(x, weight), "[..., N]");
  check.float_output("out", out);
}

}  // namespace trine
