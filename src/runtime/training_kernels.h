// The kernels that only training needs. The rules of kernels.h apply.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/attention_backward_params.h"
#include "core/rounded_linear_params.h"

namespace trine {

class BackwardKernels {
 public:
  virtual ~BackwardKernels() = default;

  // `rows` counts the call's (query, head) pairs.
  virtual size_t attention_backward_scratch(int64_t rows, int dim) const = 0;
  virtual void attention_backward(const AttentionBackwardParams& params, std::byte* scratch) = 0;
};

// The forward pass of a ternary layer in training.
class RoundedLinearKernels {
 public:
  virtual ~RoundedLinearKernels() = default;

  virtual void quantize_rows(const QuantizeRowsParams& params) = 0;
  virtual size_t rounded_linear_scratch(int64_t rows, int64_t columns) const = 0;
  virtual void rounded_linear(const RoundedLinearParams& params, std::byte* scratch) = 0;
};

}  // namespace trine
