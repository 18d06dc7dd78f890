// The kernels of a mixture of experts, under the rules of kernels.h.
#pragma once

#include <cstddef>

#include "core/expert_params.h"

namespace trine {

class ExpertKernels {
 public:
  virtual ~ExpertKernels() = default;

  virtual void route(const RouteParams& params) = 0;
  virtual size_t grouped_linear_scratch(const GroupedLinearParams& params) const = 0;
  virtual void grouped_linear(const GroupedLinearParams& params, std::byte* scratch) = 0;
  virtual void mix(const MixParams& params) = 0;
};

}  // namespace trine
