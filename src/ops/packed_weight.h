// What lies behind a TernaryWeight.
#pragma once

#include <memory>
#include <utility>

#include "core/params.h"
#include "quant/code_matrix.h"
#include "runtime/array.h"
#include "trine/ternary.h"

namespace trine::detail {

struct PackedWeight {
  static const PackedWeight& of(const TernaryWeight& weight) { return *weight.packed_; }
  static TernaryWeight share(PackedWeight packed) {
    return TernaryWeight(std::make_shared<const PackedWeight>(std::move(packed)));
  }
  // Makes a weight in memory that it does not own. That memory holds the tiles of a weight of this
  // shape, which were packed for the same kind of device.
  static TernaryWeight borrow(const Tensor& tiles, int64_t rows, int64_t columns,
                              const Dims& scale_shape);

  WeightPanels panels;
  Array tiles;       // Bytes: the panels, and then the scales.
  Dims scale_shape;  // As the user gave it. Kernels always find a scale for each row.
};

}  // namespace trine::detail

namespace trine {

// Packs a matrix into the panels of the context's device.
TernaryWeight pack_weight(const Context& context, const CodeMatrix& matrix);

}  // namespace trine
