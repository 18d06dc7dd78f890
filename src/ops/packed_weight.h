// What lies behind a TernaryWeight.
#pragma once

#include <memory>
#include <utility>

#include "core/params.h"
#include "runtime/array.h"
#include "trine/ternary.h"

namespace trine::detail {

struct PackedWeight {
  static const PackedWeight& of(const TernaryWeight& weight) { return *weight.packed_; }
  static TernaryWeight share(PackedWeight packed) {
    return TernaryWeight(std::make_shared<const PackedWeight>(std::move(packed)));
  }
  // A weight in memory that is not its own: the tiles of one of this shape, or a copy of them on a
  // device of the same kind.
  static TernaryWeight borrow(const Tensor& tiles, int64_t rows, int64_t columns,
                              const Dims& scale_shape);

  TritPanels panels;
  Array tiles;       // Bytes: the panels, and then the scales.
  Dims scale_shape;  // As the user gave it. Kernels always find a scale for each row.
};

}  // namespace trine::detail
