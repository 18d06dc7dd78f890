// Ternary matrices on the host, read a row at a time from whatever form they came in, so that no
// unpacked copy is ever made. They borrow the tensors they are made from, which lie on the CPU.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "core/check.h"
#include "trine/ternary.h"

namespace trine {

struct TritScales {
  float at(int64_t row, int64_t group) const {
    return values[shape.size() == 0 ? 0 : row * groups() + group];
  }
  int64_t groups() const { return shape.size() == 2 ? shape[1] : 1; }

  Dims shape;  // [], [N] or [N, groups]
  std::vector<float> values{1.0F};
};

struct TritMatrix {
  int64_t rows = 0;
  int64_t columns = 0;
  // Writes the trits of one row, or throws at a bad value. Called from many threads.
  std::function<void(int64_t row, int8_t* trits)> read_row;
  TritScales scales{};
};

// `what` opens the message of each error, as in "TernaryWeight.from_trits: trits".
TritMatrix trits_of_int8(const std::string& what, const Tensor& trits);
TritMatrix trits_of_packed(const std::string& what, const Tensor& data, PackedFormat format);
TritMatrix trits_by_abs_mean(const std::string& what, const Tensor& matrix);

// Stacks the rows of matrices of one width. The result has the largest scale groups that suit them
// all.
TritMatrix stack_rows(std::vector<TritMatrix> parts);

}  // namespace trine
