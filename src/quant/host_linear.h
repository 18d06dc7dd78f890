// A linear layer on the host, between a checkpoint and a device. It borrows the checkpoint's bytes.
#pragma once

#include <cstdint>
#include <optional>
#include <variant>
#include <vector>

#include "quant/code_matrix.h"
#include "runtime/array.h"

namespace trine {

// A matrix [N, K] in each format that the kernels can multiply by. An Array holds dense floats.
using HostMatrix = std::variant<Array, CodeMatrix>;

struct HostNorm {
  std::vector<float> weight;
  float epsilon = 0;
};

struct HostLinear {
  // The matrix of floats as it is.
  static HostLinear dense(const Array& floats) { return {.matrix = floats, .stored = floats}; }
  // The same values in the smallest format that holds them, exactly or as find_trits_within_a_step
  // rounds them. A table of embeddings has no input to scale, which rules one format out.
  static HostLinear smallest(const Array& floats, bool is_table);

  Dims shape() const;

  HostMatrix matrix;
  Array stored;  // The checkpoint's tensor, which `matrix` reads.
  Activations activations = Activations::kFloat;
  std::vector<float> bias{};  // Empty if there is none.

  // At most one of these two applies to the input first. The scales serve a matrix whose magnitude
  // changes between columns at places that its groups cannot follow. The largest is near 1.
  std::optional<HostNorm> norm{};
  std::vector<float> input_scales{};
};

}  // namespace trine
