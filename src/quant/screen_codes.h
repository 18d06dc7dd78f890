// Rounds a head to the 4-bit codes of its screen, as core/screen_rule.h describes.
#pragma once

#include <cstdint>
#include <vector>

#include "core/screen_params.h"
#include "quant/code_matrix.h"
#include "runtime/array.h"

namespace trine {

class ScreenCodes {
 public:
  // Borrows a float matrix of the CPU with contiguous rows, and takes its values as rounded to
  // `dtype`. `release` may be called from many threads, and for bytes that are read again.
  ScreenCodes(const Tensor& matrix, DType dtype, Release release);

  // Its scale is 1. Reading one of its rows also fills in that entry of rows(), so that the head is
  // read only once.
  CodeMatrix matrix();

  const std::vector<ScreenRow>& rows() const { return rows_; }
  std::vector<ScreenColumn> columns() const;
  float centre_length() const;

 private:
  void read(int64_t row, float* values) const;
  void release_rows(int64_t first, int64_t end) const;
  void measure_columns();
  ScreenRow round(float* values, int8_t* codes) const;

  Tensor matrix_;
  DType dtype_;
  Release release_;
  std::vector<float> centres_, inverse_spreads_, weight_dither_, input_dither_;
  std::vector<ScreenRow> rows_;
};

}  // namespace trine
