// Aliasing tests for strided views.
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

// Whether two views share a byte. The test is exact, so interleaved views do not overlap. If the
// strides are so irregular that the search gives up, the answer is true.
bool overlap(const Tensor& a, const Tensor& b);

// Whether two views have the same elements at the same indices.
bool is_same_view(const Tensor& a, const Tensor& b);

// Whether a view's elements lie one after another, with its last axis innermost.
bool is_dense(const Tensor& tensor);

// Whether two indices of one view name the same element.
bool overlaps_itself(const Tensor& tensor);

}  // namespace trine
