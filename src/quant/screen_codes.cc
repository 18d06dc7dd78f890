#include "quant/screen_codes.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <numeric>
#include <random>
#include <utility>

#include "core/floats.h"
#include "core/packing_params.h"
#include "runtime/parallel.h"

namespace trine {
namespace {

constexpr int kBits = 4;

// The offsets have 17 bits, so that adding one to the largest code is exact and cannot round it up.
std::vector<float> dither(int64_t count, uint32_t seed) {
  std::mt19937 random(seed);
  std::vector<float> offsets(count);
  for (float& offset : offsets) {
    offset = (static_cast<float>(random() >> 16U) + 0.5F) * 0x1p-16F - 0.5F;
  }
  return offsets;
}

// This reorders the values.
float quantile(std::vector<float>& values, size_t percent) {
  const auto place = values.begin() + static_cast<int64_t>(values.size() * percent / 100);
  std::ranges::nth_element(values, place);
  return *place;
}

}  // namespace

ScreenCodes::ScreenCodes(const Tensor& matrix, DType dtype, Release release)
    : matrix_(matrix),
      dtype_(dtype),
      release_(std::move(release)),
      centres_(matrix.size(1)),
      inverse_spreads_(matrix.size(1)),
      weight_dither_(dither(matrix.size(1), 1)),
      input_dither_(dither(matrix.size(1), 2)),
      rows_(matrix.size(0)) {
  measure_columns();
}

void ScreenCodes::read(int64_t row, float* values) const {
  const int64_t width = matrix_.size(1);
  visit_float(matrix_.dtype(), [&]<class T>(T) {
    const T* from = static_cast<const T*>(matrix_.data()) + row * matrix_.stride(0);
    std::transform(from, from + width, values, [](T value) { return static_cast<float>(value); });
  });
  if (dtype_ == matrix_.dtype()) return;
  visit_float(dtype_, [&]<class T>(T) {
    for (int64_t i = 0; i < width; ++i) values[i] = static_cast<float>(T(values[i]));
  });
}

void ScreenCodes::release_rows(int64_t first, int64_t end) const {
  if (!release_) return;
  const Tensor rows = matrix_.slice(0, first, end);
  release_({static_cast<const std::byte*>(rows.data()),
            static_cast<size_t>(rows.elements()) * size_of(rows.dtype())});
}

// Any centres and spreads are correct, and good ones only make the candidates few. So they come
// from a sample of the rows, and from quantiles, which a few wild rows do not move.
void ScreenCodes::measure_columns() {
  const int64_t width = matrix_.size(1);
  const int64_t count = std::min<int64_t>(matrix_.size(0), 1024);
  const int threads = threads_for(default_threads(), count * width);
  std::vector<float> sample(count * width);
  parallel_for(threads, count,
               [&](int64_t i, int) { read(i * matrix_.size(0) / count, &sample[i * width]); });
  release_rows(0, matrix_.size(0));
  std::vector<float> spreads(width);
  parallel_for(threads, width, [&](int64_t column, int) {
    std::vector<float> values(count);
    for (int64_t i = 0; i < count; ++i) {
      const float value = sample[i * width + column];
      values[i] = std::abs(value) < 0x1p60F ? value : 0;
    }
    const float low = quantile(values, 5);
    const float high = quantile(values, 95);
    centres_[column] = (low + high) / 2;
    spreads[column] = high - low;
  });
  // The few values of a column that is nearly constant must not decide the scales of their rows.
  std::vector<float> reordered = spreads;
  const float usual = quantile(reordered, 50);
  const float least = usual > 0x1p-60F ? usual / 16 : 1;
  std::ranges::transform(spreads, inverse_spreads_.begin(),
                         [least](float spread) { return 1 / std::max(spread, least); });
}

// The loops are written so that they vectorise. Magnitudes are compared as integers, which also
// puts NaN above infinity.
ScreenRow ScreenCodes::round(float* values, int8_t* codes) const {
  const int64_t width = matrix_.size(1);
  int32_t positive = 0;
  int32_t negative = 0;
  for (int64_t i = 0; i < width; ++i) {
    values[i] = (values[i] - centres_[i]) * inverse_spreads_[i];
    const auto word = std::bit_cast<uint32_t>(values[i]);
    positive = std::max(positive, static_cast<int32_t>(word));
    negative = std::max(negative, static_cast<int32_t>(word ^ 0x80000000U));
  }
  if (!std::isfinite(std::bit_cast<float>(std::max(positive, negative)))) {
    std::fill_n(codes, width, 0);
    return {NAN, NAN};
  }
  const float scale = std::max(
      least_scale(std::bit_cast<float>(positive), std::bit_cast<float>(negative), kBits), 0x1p-60F);

  std::array<float, kScreenColumnMultiple> squares{};
  const float factor = 1 / scale;
  for (int64_t first = 0; first < width; first += kScreenColumnMultiple) {
    for (int i = 0; i < kScreenColumnMultiple; ++i) {
      const float value = values[first + i] * factor;
      squares[i] += value * value;
    }
  }
  const float* offsets = weight_dither_.data();
  for (int64_t i = 0; i < width; ++i) {
    // The last sum has no bits below 1, so it rounds to nearest even, and ends in the code.
    const float sum = values[i] * factor + offsets[i] + 0x1.8p23F;
    codes[i] = static_cast<int8_t>(std::bit_cast<int32_t>(sum));
  }
  return {scale, std::sqrt(std::accumulate(squares.begin(), squares.end(), 0.0F))};
}

CodeMatrix ScreenCodes::matrix() {
  const auto read_row = [this](int64_t row, int8_t* codes) {
    std::vector<float> values(matrix_.size(1));
    read(row, values.data());
    rows_[row] = round(values.data(), codes);
    constexpr int64_t kReleasedRows = 512;
    if ((row + 1) % kReleasedRows == 0) release_rows(row + 1 - kReleasedRows, row + 1);
  };
  return {.rows = matrix_.size(0), .columns = matrix_.size(1), .read_row = read_row, .bits = kBits};
}

std::vector<ScreenColumn> ScreenCodes::columns() const {
  std::vector<ScreenColumn> columns(centres_.size());
  for (size_t i = 0; i < columns.size(); ++i) {
    columns[i] = {centres_[i], 1 / inverse_spreads_[i], weight_dither_[i], input_dither_[i]};
  }
  return columns;
}

float ScreenCodes::centre_length() const {
  double squares = 0;
  for (size_t i = 0; i < centres_.size(); ++i) {
    squares += std::pow(double{centres_[i]} * inverse_spreads_[i], 2);
  }
  return static_cast<float>(std::sqrt(squares));
}

}  // namespace trine
