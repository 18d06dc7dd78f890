#pragma once

#include "core/params.h"

namespace trine::cuda {

// values = activation(values) * up
template <int kCount>
__device__ __forceinline__ void apply_gate(Gate kind, float (&values)[kCount],
                                           const float (&up)[kCount]) {
  switch (kind) {
    case Gate::kSilu:
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        values[i] = __fdividef(values[i], 1 + __expf(-values[i])) * up[i];
      break;
    case Gate::kRelu2:
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        values[i] = (values[i] < 0 ? 0 : values[i] * values[i]) * up[i];
      break;
  }
}

}  // namespace trine::cuda
