// Whether strided views share memory.
#pragma once

#include <cstdint>

#include "trine/tensor.h"

namespace trine {

// The bytes [begin, end) that a view spans, relative to its data pointer.
struct ByteRange {
  int64_t begin = 0;
  int64_t end = 0;
};

ByteRange byte_range(const Tensor& tensor);

// Exact, so views that interleave without sharing a byte do not overlap. Strides so irregular that
// the search gives up count as overlapping.
bool overlap(const Tensor& a, const Tensor& b);

// The same elements at the same indices.
bool is_same_view(const Tensor& a, const Tensor& b);

// Whether two indices of one view name the same element.
bool overlaps_itself(const Tensor& tensor);

}  // namespace trine
