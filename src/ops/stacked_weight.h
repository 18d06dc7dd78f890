// What lies behind a WeightStack: the experts' weights as the rows of one tall matrix.
#pragma once

#include <cstdint>
#include <span>
#include <variant>
#include <vector>

#include "ops/packed_weight.h"
#include "ops/weight_format.h"
#include "trine/experts.h"

namespace trine {
namespace detail {

// Copies share the memory.
struct StackedWeight {
  using Matrix = std::variant<Array, PackedWeight>;

  static const StackedWeight& of(const WeightStack& face) { return *face.stacked_; }
  WeightStack face() const { return WeightStack(*this); }

  // These check the weights and copy them.
  static StackedWeight copy(const Context& context, std::span<const PackedWeight> weights);
  static StackedWeight copy(const Context& context, std::span<const Tensor> weights);
  // Takes each expert's layers in turn, and joins them as LinearWeight does. They all have one
  // format, and nothing but a matrix.
  static StackedWeight place(const Placement& placement, std::vector<HostLinear> layers,
                             int64_t experts);
  // Checks that the matrix is one that a stack of this size could have.
  static StackedWeight borrow(Matrix matrix, int64_t experts, int64_t rows);

  Dims shape() const;  // [E, N, K]
  // The memory of the matrix.
  const Array& memory() const;
  WeightSize size() const;

  // Dense floats [E * N, K], or else packed, with each expert's rows padded as its own would be.
  Matrix matrix;
  int64_t experts = 0;
  int64_t rows = 0;
};

}  // namespace detail

using detail::StackedWeight;

}  // namespace trine
