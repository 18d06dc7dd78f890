#include "quant/rounding.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>
#include <vector>

#include "core/floats.h"
#include "core/packing_params.h"
#include "runtime/parallel.h"

namespace trine {
namespace {

// Calls body(i, value) for `count` columns from `first`. The dense case is spelled out so that it
// vectorises.
template <class Body>
void for_columns(const Tensor& matrix, int64_t row, int64_t first, int64_t count, Body body) {
  visit_float(matrix.dtype(), [&]<class T>(T) {
    const int64_t step = matrix.stride(1);
    const T* data = static_cast<const T*>(matrix.data()) + row * matrix.stride(0) + first * step;
    if (step == 1) {
      for (int64_t i = 0; i < count; ++i) body(i, static_cast<float>(data[i]));
    } else {
      for (int64_t i = 0; i < count; ++i) body(i, static_cast<float>(data[i * step]));
    }
  });
}

}  // namespace

GroupScales integer_scales(std::vector<float> scales, const Dims& shape, int64_t group) {
  for (float& scale : scales) {
    scale = std::bit_cast<float>((std::bit_cast<uint32_t>(scale) + 0xFFFFU) & 0xFFFF0000U);
  }
  // Only subnormal f16 values have fewer bits than a bf16. If a scale would keep fewer than five,
  // or is too large to be stored as f16, the matrix keeps its scales in f32.
  const auto suits_f16 = [](float scale) {
    return scale == 0 || (scale >= 0x1p-20F && scale <= 255);
  };
  if (std::ranges::all_of(scales, suits_f16)) {
    for (float& scale : scales) {
      if (scale < 0x1p-14F) scale = std::ceil(scale * 0x1p24F) * 0x1p-24F;
    }
  }
  return {group > 0 ? Dims{shape[0], shape[1] / group} : Dims{shape[0]}, std::move(scales)};
}

CodeMatrix round_to_integers(const std::string& what, const Tensor& matrix, int bits,
                             int64_t group) {
  const int64_t rows = matrix.size(0);
  const int64_t width = group > 0 ? group : matrix.size(1);
  const int64_t groups = group > 0 ? matrix.size(1) / group : 1;
  std::vector<float> least(rows * groups);
  parallel_for(threads_for(default_threads(), matrix.elements()), rows, [&](int64_t row, int) {
    for (int64_t i = 0; i < groups; ++i) {
      // Magnitudes are compared as integers, which vectorises and puts NaN above infinity.
      int32_t positive = 0;
      int32_t negative = 0;
      for_columns(matrix, row, i * width, width, [&](int64_t, float value) {
        const auto word = std::bit_cast<uint32_t>(value);
        positive = std::max(positive, static_cast<int32_t>(word));
        negative = std::max(negative, static_cast<int32_t>(word ^ 0x80000000U));
      });
      if (!std::isfinite(std::bit_cast<float>(std::max(positive, negative)))) {
        fail(what, " holds NaN or infinity in row ", row);
      }
      least[row * groups + i] =
          least_scale(std::bit_cast<float>(positive), std::bit_cast<float>(negative), bits);
    }
  });
  GroupScales scales = integer_scales(std::move(least), matrix.shape(), group);

  const auto read_row = [=, values = scales.values](int64_t row, int8_t* codes) {
    for (int64_t i = 0; i < groups; ++i, codes += width) {
      const float scale = values[row * groups + i];
      const float divisor = scale == 0 ? 1 : scale;
      for_columns(matrix, row, i * width, width, [=](int64_t column, float value) {
        // The sum has no bits below 1, so it rounds to nearest even, and ends in the code.
        codes[column] = static_cast<int8_t>(std::bit_cast<int32_t>(value / divisor + 0x1.8p23F));
      });
    }
  };
  return {rows, matrix.size(1), read_row, std::move(scales), bits};
}

}  // namespace trine
