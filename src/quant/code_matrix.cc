#include "quant/code_matrix.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <iterator>
#include <numeric>
#include <utility>

#include "core/floats.h"
#include "core/packing_params.h"
#include "runtime/parallel.h"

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

// The first column whose code is outside [least, most], or -1.
int64_t find_outside(const int8_t* codes, int64_t columns, int least, int most) {
  const auto rank = [least](int8_t code) { return static_cast<uint8_t>(code - least); };
  uint8_t largest = 0;
  for (int64_t column = 0; column < columns; ++column) {
    largest = std::max(largest, rank(codes[column]));
  }
  if (largest <= most - least) return -1;
  const auto is_outside = [&](int8_t code) { return rank(code) > most - least; };
  return std::find_if(codes, codes + columns, is_outside) - codes;
}

// One 2-bit field of each byte of a row, and whether all are trits. With a constant shift the loop
// works on whole vectors of bytes.
template <int kField>
bool read_field(const Tensor& data, int64_t row, int8_t* trits) {
  uint8_t largest = 0;
  for_row<uint8_t>(data, row, [&largest, trits](int64_t column, uint8_t byte) {
    const auto code = static_cast<uint8_t>((byte >> (2 * kField)) & 3);
    largest = std::max(largest, code);
    trits[column] = static_cast<int8_t>(code - 1);
  });
  return largest <= 2;
}

}  // namespace

CodeMatrix codes_of_int8(const std::string& what, const Tensor& codes, int bits) {
  const auto read_row = [=](int64_t row, int8_t* out) {
    for_row<int8_t>(codes, row, [=](int64_t column, int8_t code) { out[column] = code; });
    const int64_t bad = find_outside(out, codes.size(1), least_code(bits), most_code(bits));
    if (bad < 0) return;
    fail(what, bits == 2 ? " must hold -1, 0 or 1" : " must be from -8 to 7 for 4 bits", ", got ",
         int{out[bad]}, " at [", row, ", ", bad, "]");
  };
  return {codes.size(0), codes.size(1), read_row, {}, bits};
}

CodeMatrix trits_of_packed(const std::string& what, const Tensor& data, PackedFormat format) {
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
    constexpr std::array kFields{read_field<0>, read_field<1>, read_field<2>, read_field<3>};
    if (!kFields[row / data.size(0)](data, stored_row, out)) {
      fail(what, " holds the invalid 2-bit code 3 at [", stored_row, ", ",
           find_outside(out, data.size(1), -1, 1), "]");
    }
  };
  return {4 * data.size(0), data.size(1), read_row};
}

GroupScales abs_mean_scale(const std::vector<double>& row_sums, int64_t elements) {
  const double mean = std::accumulate(row_sums.begin(), row_sums.end(), 0.0) /
                      static_cast<double>(std::max<int64_t>(elements, 1));
  return {{}, {std::max(static_cast<float>(mean), kMinMagnitude)}};
}

CodeMatrix trits_by_abs_mean(const std::string& what, const Tensor& matrix) {
  std::vector<double> sums(matrix.size(0));
  parallel_for(default_threads(), matrix.size(0), [&](int64_t row, int) {
    double sum = 0;
    for_float_row(matrix, row, [&](int64_t, float value) { sum += std::abs(value); });
    if (!std::isfinite(sum)) fail(what, " holds NaN or infinity in row ", row);
    sums[row] = sum;
  });
  const GroupScales scales = abs_mean_scale(sums, matrix.elements());
  const float scale = scales.values.front();
  // Rounds to the nearest trit. A tie goes to the even one, 0.
  const auto read_row = [=](int64_t row, int8_t* trits) {
    for_float_row(matrix, row, [=](int64_t column, float value) {
      const float ratio = value / scale;
      trits[column] = static_cast<int8_t>(int{ratio > 0.5F} - int{ratio < -0.5F});
    });
  };
  return {matrix.size(0), matrix.size(1), read_row, scales};
}

CodeMatrix stack_rows(std::vector<CodeMatrix> parts) {
  if (parts.size() == 1) return std::move(parts.front());
  CodeMatrix stacked{0, parts.front().columns, {}, {{}, {}}, parts.front().bits};
  const bool has_offsets = std::ranges::any_of(
      parts, [](const CodeMatrix& part) { return !part.scales.offsets.empty(); });
  int64_t groups = 1;
  for (const CodeMatrix& part : parts) groups = std::lcm(groups, part.scales.groups());
  for (const CodeMatrix& part : parts) {
    stacked.rows += part.rows;
    stacked.bits = std::max(stacked.bits, part.bits);
    const int64_t repeats = groups / part.scales.groups();
    for (int64_t row = 0; row < part.rows; ++row) {
      for (int64_t group = 0; group < part.scales.groups(); ++group) {
        std::fill_n(std::back_inserter(stacked.scales.values), repeats, part.scales.at(row, group));
        std::fill_n(std::back_inserter(stacked.scales.offsets), has_offsets ? repeats : 0,
                    part.scales.offset_at(row, group));
      }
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
