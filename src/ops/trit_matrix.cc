#include "ops/trit_matrix.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "core/floats.h"
#include "core/parallel.h"
#include "core/params.h"

namespace trine {
namespace {

// Calls body(column, element) along one row. The dense case is spelled out so that it vectorises.
template <class T, class Body>
void for_row(const Tensor& matrix, int64_t row, Body body) {
  const int64_t columns = matrix.size(1);
  const int64_t step = matrix.stride(1);
  const T* data = static_cast<const T*>(matrix.data()) + row * matrix.stride(0);
  if (step == 1) {
    for (int64_t column = 0; column < columns; ++column) body(column, data[column]);
  } else {
    for (int64_t column = 0; column < columns; ++column) body(column, data[column * step]);
  }
}

template <class Body>
void for_float_row(const Tensor& matrix, int64_t row, Body body) {
  visit_float(matrix.dtype(), [&]<class T>(T) {
    for_row<T>(matrix, row,
               [&](int64_t column, T value) { body(column, static_cast<float>(value)); });
  });
}

// The first column that holds no trit, or -1.
int64_t find_non_trit(const int8_t* trits, int64_t columns) {
  const auto code = [](int8_t trit) { return static_cast<uint8_t>(trit + 1); };
  uint8_t largest = 0;
  for (int64_t column = 0; column < columns; ++column) {
    largest = std::max(largest, code(trits[column]));
  }
  if (largest <= 2) return -1;
  return std::find_if(trits, trits + columns, [&](int8_t trit) { return code(trit) > 2; }) - trits;
}

// The one magnitude of the nonzero values in each run of kScaleGroupMultiple columns, or 0.
std::vector<float> block_magnitudes(const std::string& what, const Tensor& matrix, int64_t blocks) {
  std::vector<float> magnitudes(matrix.size(0) * blocks);
  parallel_for(default_threads(), matrix.size(0), [&](int64_t row, int) {
    for_float_row(matrix, row, [&](int64_t column, float value) {
      if (!std::isfinite(value)) fail(what, " holds ", value, " at [", row, ", ", column, "]");
      float& seen = magnitudes[row * blocks + column / kScaleGroupMultiple];
      if (seen == 0) seen = std::abs(value);
      if (value != 0 && std::abs(value) != seen) {
        fail(what, " is not ternary: [", row, ", ", column, "] is ", value, " beside values of ±",
             seen);
      }
    });
  });
  return magnitudes;
}

// One magnitude for each run of `run` blocks, or nothing if some run has two.
std::vector<float> merge_runs(const std::vector<float>& magnitudes, int64_t run) {
  std::vector<float> merged(magnitudes.size() / run);
  for (size_t block = 0; block < magnitudes.size(); ++block) {
    float& seen = merged[block / run];
    if (seen == 0) seen = magnitudes[block];
    if (magnitudes[block] != 0 && magnitudes[block] != seen) return {};
  }
  return merged;
}

TritScales coarsest_scales(const std::string& what, const Tensor& matrix) {
  if (matrix.elements() == 0) return {};
  const int64_t rows = matrix.size(0);
  const int64_t blocks = ceil_div(matrix.size(1), kScaleGroupMultiple);
  const std::vector<float> magnitudes = block_magnitudes(what, matrix, blocks);
  if (auto one = merge_runs(magnitudes, rows * blocks); !one.empty()) return {{}, std::move(one)};
  if (auto each = merge_runs(magnitudes, blocks); !each.empty()) return {{rows}, std::move(each)};
  if (matrix.size(1) % kScaleGroupMultiple != 0) {
    fail(what, " is not ternary: a row has several magnitudes, and its ", matrix.size(1),
         " columns do not divide into groups of ", kScaleGroupMultiple);
  }
  for (int64_t run = blocks / 2; run > 1; --run) {
    if (blocks % run != 0) continue;
    if (auto groups = merge_runs(magnitudes, run); !groups.empty()) {
      return {{rows, blocks / run}, std::move(groups)};
    }
  }
  return {{rows, blocks}, magnitudes};
}

// Rounds each value of matrix / unit to the nearest trit. A tie goes to the even one, 0.
TritMatrix round_to_trits(const Tensor& matrix, float unit, float threshold, TritScales scales) {
  const auto read_row = [=](int64_t row, int8_t* trits) {
    for_float_row(matrix, row, [=](int64_t column, float value) {
      const float ratio = value / unit;
      trits[column] = static_cast<int8_t>(int{ratio > threshold} - int{ratio < -threshold});
    });
  };
  return {matrix.size(0), matrix.size(1), read_row, std::move(scales)};
}

}  // namespace

TritMatrix trits_of_int8(const std::string& what, const Tensor& trits) {
  const auto read_row = [=](int64_t row, int8_t* out) {
    for_row<int8_t>(trits, row, [=](int64_t column, int8_t trit) { out[column] = trit; });
    if (const int64_t bad = find_non_trit(out, trits.size(1)); bad >= 0) {
      fail(what, " must hold -1, 0 or 1, got ", int{out[bad]}, " at [", row, ", ", bad, "]");
    }
  };
  return {trits.size(0), trits.size(1), read_row};
}

TritMatrix trits_of_packed(const std::string& what, const Tensor& data, PackedFormat format) {
  if (format == PackedFormat::kRow2) {
    const auto read_row = [=](int64_t row, int8_t* out) {
      for_row<uint8_t>(data, row, [=](int64_t column, uint8_t byte) {
        for (int field = 0; field < 4; ++field) {
          const int code = byte >> (2 * field);
          out[4 * column + field] = static_cast<int8_t>((code & 1) - ((code >> 1) & 1));
        }
      });
    };
    return {data.size(0), 4 * data.size(1), read_row};
  }
  const auto read_row = [=](int64_t row, int8_t* out) {
    const int64_t stored_row = row % data.size(0);
    const auto shift = static_cast<int>(2 * (row / data.size(0)));
    for_row<uint8_t>(data, stored_row, [=](int64_t column, uint8_t byte) {
      out[column] = static_cast<int8_t>(((byte >> shift) & 3) - 1);
    });
    if (const int64_t bad = find_non_trit(out, data.size(1)); bad >= 0) {
      fail(what, " holds the invalid 2-bit code 3 at [", stored_row, ", ", bad, "]");
    }
  };
  return {4 * data.size(0), data.size(1), read_row};
}

TritMatrix trits_of_dense(const std::string& what, const Tensor& matrix) {
  return round_to_trits(matrix, 1, 0, coarsest_scales(what, matrix));
}

TritMatrix trits_by_abs_mean(const std::string& what, const Tensor& matrix) {
  std::vector<double> sums(matrix.size(0));
  parallel_for(default_threads(), matrix.size(0), [&](int64_t row, int) {
    double sum = 0;
    for_float_row(matrix, row, [&](int64_t, float value) { sum += std::abs(value); });
    if (!std::isfinite(sum)) fail(what, " holds NaN or infinity in row ", row);
    sums[row] = sum;
  });
  const double mean = std::accumulate(sums.begin(), sums.end(), 0.0) /
                      static_cast<double>(std::max<int64_t>(matrix.elements(), 1));
  const float scale = std::max(static_cast<float>(mean), kMinMagnitude);
  return round_to_trits(matrix, scale, 0.5F, {{}, {scale}});
}

TritMatrix stack_rows(std::vector<TritMatrix> parts) {
  TritMatrix stacked{.columns = parts.front().columns, .read_row = {}, .scales = {{}, {}}};
  const int64_t groups = parts.front().scales.groups();
  for (const TritMatrix& part : parts) {
    stacked.rows += part.rows;
    for (int64_t i = 0; i < part.rows * groups; ++i) {
      stacked.scales.values.push_back(part.scales.at(i / groups, i % groups));
    }
  }
  stacked.scales.shape = {stacked.rows, groups};
  stacked.read_row = [parts = std::move(parts)](int64_t row, int8_t* trits) {
    auto part = parts.begin();
    for (; row >= part->rows; ++part) row -= part->rows;
    part->read_row(row, trits);
  };
  return stacked;
}

}  // namespace trine
