// Moves sums over the rows of a matrix into the kernel that has just worked along those rows.
//
// The backward pass of a norm reduces each row, and then sums the weight's gradient over all rows.
// As two kernels, both read the whole matrix. Here the first takes over all the second's work on
// elements, and leaves a few partial sums for each column. The second only adds those up.
#pragma once

#include <cstdint>
#include <functional>

#include "expr/schedule.h"

namespace trine {

// A kernel is merged only if each partial sum stands for at least this many rows, and those of
// one reduction fit in this many bytes.
inline constexpr int64_t kRowsPerPartialSum = 8;
inline constexpr size_t kMostPartialBytes = 32 << 20;

// `partial_rows` gives the value of FusedKernel::partial_rows with which the device would run a
// merged kernel, or 0 if it cannot.
void merge_column_sums(Schedule& schedule,
                       const std::function<int64_t(const FusedKernel&)>& partial_rows);

}  // namespace trine
