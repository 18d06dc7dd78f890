// Ternary and integer matrices on the host. They are read a row at a time from whatever form they
// came in, so that no unpacked copy is ever made. They borrow the tensors that they are made from,
// which lie on the CPU.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "core/check.h"
#include "trine/ternary.h"

namespace trine {

struct GroupScales {
  int64_t groups() const { return shape.size() == 2 ? shape[1] : 1; }
  int64_t index(int64_t row, int64_t group) const {
    return shape.size() == 0 ? 0 : row * groups() + group;
  }
  float at(int64_t row, int64_t group) const { return values[index(row, group)]; }
  float offset_at(int64_t row, int64_t group) const {
    return offsets.empty() ? 0 : offsets[index(row, group)];
  }

  Dims shape;  // [], [N] or [N, groups]
  std::vector<float> values{1.0F};
  std::vector<float> offsets{};  // Empty, or one for each value. Trits have none.
};

// A weight is code * scale + offset.
struct CodeMatrix {
  int64_t rows = 0;
  int64_t columns = 0;
  // Writes the signed codes of one row, or throws at a bad value. It is called from many threads.
  std::function<void(int64_t row, int8_t* codes)> read_row;
  GroupScales scales{};
  int bits = 2;  // 2 for trits, 4 or 8.
};

// `what` opens the message of each error, as in "TernaryWeight.from_trits: trits".
CodeMatrix codes_of_int8(const std::string& what, const Tensor& codes, int bits);
CodeMatrix trits_of_packed(const std::string& what, const Tensor& data, PackedFormat format);
CodeMatrix trits_by_abs_mean(const std::string& what, const Tensor& matrix);
// The one scale of that rule, from the sum of the magnitudes in each row.
GroupScales abs_mean_scale(const std::vector<double>& row_sums, int64_t elements);

// Stacks the rows of matrices with the same columns. The result has the most bits among them, and
// the largest scale groups that suit them all.
CodeMatrix stack_rows(std::vector<CodeMatrix> parts);

}  // namespace trine
