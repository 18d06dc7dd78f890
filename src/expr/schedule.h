// Lowers a graph to fused kernels for the shapes and strides of one call. The result is the same
// for every device.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "core/fused_kernel.h"
#include "expr/graph.h"

namespace trine {

// Kernels refer to buffers by index: first the arguments, then the outputs, then the temporaries.
struct Schedule {
  std::vector<FusedKernel> kernels;
  int first_temporary = 0;
  // The size of each temporary, which holds f32 values for a later kernel.
  std::vector<size_t> temporary_bytes;
  // The scalars that the kernels read: a slot for each argument, which the caller fills, followed
  // by the values of the element counts (Shaping::kCount).
  std::vector<float> numbers;
  // For each output, a bit mask of the arguments that it may overwrite in place, by being exactly
  // the same view.
  std::vector<uint64_t> may_overwrite;
};

// The outputs must have the shapes of the results.
Schedule make_schedule(const Graph& graph, const std::vector<NodeType>& types,
                       const std::vector<FusedArgument>& arguments,
                       const std::vector<Tensor>& outputs);

// Returns the offset of each temporary in one block of memory, and then the size of that block.
// Temporaries share memory if the last kernel that uses one comes before the first of the other.
std::vector<size_t> place_temporaries(const Schedule& schedule, size_t alignment);

}  // namespace trine
