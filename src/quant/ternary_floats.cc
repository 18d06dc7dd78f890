// Values are compared as bits, which vectorises for every float type. Where a set of magnitudes has
// one nonzero value, that is their bitwise OR.
#include "quant/ternary_floats.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <span>
#include <type_traits>
#include <utility>

#include "core/floats.h"
#include "core/params.h"
#include "runtime/array.h"
#include "runtime/parallel.h"

namespace trine {
namespace {

// One row, as signed integers of T's size.
template <class T>
class RowBits {
 public:
  using Bits = std::conditional_t<sizeof(T) == 4, int32_t, int16_t>;

  // How far apart the bits of neighbouring magnitudes are. f32 has 13 more bits than f16.
  static constexpr Bits kStep = sizeof(T) == 4 ? 1 << 13 : 1;

  static Bits magnitude(Bits bits) { return bits & std::numeric_limits<Bits>::max(); }
  static float value(Bits bits) { return static_cast<float>(std::bit_cast<T>(bits)); }

  // A strided row is gathered into `room`, which must be empty.
  RowBits(const Tensor& matrix, int64_t row, std::vector<T>& room)
      : data_(static_cast<const T*>(matrix.data()) + row * matrix.stride(0)) {
    if (matrix.stride(1) == 1) return;
    for (int64_t i = 0; i < matrix.size(1); ++i) room.push_back(data_[i * matrix.stride(1)]);
    data_ = room.data();
  }

  // GCC does not vectorise a bit_cast of a struct.
  Bits operator[](int64_t column) const {
    Bits bits = 0;
    std::memcpy(&bits, static_cast<const void*>(data_ + column), sizeof(bits));
    return bits;
  }

  // The magnitude that the nonzero values of these columns share, or NaN.
  float shared_magnitude(int64_t first, int64_t last) const {
    Bits all = 0;
    for (int64_t i = first; i < last; ++i) all |= magnitude((*this)[i]);
    Bits strays = 0;
    for (int64_t i = first; i < last; ++i) strays |= differs(magnitude((*this)[i]), all);
    return strays == 0 ? value(all) : NAN;
  }

  // The commoner of the two magnitudes, a step apart, that those values have, or NaN.
  float commoner_magnitude(int64_t first, int64_t last) const {
    Bits largest = 0;
    for (int64_t i = first; i < last; ++i) largest = std::max(largest, magnitude((*this)[i]));
    if (!std::isfinite(value(largest))) return NAN;
    const auto smaller = static_cast<Bits>(largest - kStep);
    int32_t lead = 0;
    Bits strays = 0;
    for (int64_t i = first; i < last; ++i) {
      const Bits next = magnitude((*this)[i]);
      lead += int{next == largest} - int{next == smaller};
      strays |= static_cast<Bits>((next != 0) & (next != largest) & (next != smaller));
    }
    return strays == 0 ? value(lead >= 0 || smaller == 0 ? largest : smaller) : NAN;
  }

  // Nonzero if both magnitudes are, and they are not the same.
  static Bits differs(Bits a, Bits b) { return static_cast<Bits>((a != 0) & (b != 0) & (a != b)); }

 private:
  const T* data_;
};

enum class Match : uint8_t { kExact, kWithinAStep };

// Fills in the magnitude of each run of `width` columns, unless some run has none.
template <class T>
bool find_block_magnitudes(const Tensor& matrix, int64_t width, Match match, float* magnitudes) {
  const int64_t blocks = ceil_div(matrix.size(1), width);
  std::atomic<bool> ternary = true;
  const auto scan = [&](int64_t row, int) {
    if (!ternary) return;
    std::vector<T> room;
    const RowBits<T> bits(matrix, row, room);
    for (int64_t block = 0; block < blocks && ternary; ++block) {
      const int64_t first = block * width;
      const int64_t last = std::min(first + width, matrix.size(1));
      float magnitude = bits.shared_magnitude(first, last);
      if (std::isnan(magnitude) && match == Match::kWithinAStep) {
        magnitude = bits.commoner_magnitude(first, last);
      }
      if (!std::isfinite(magnitude)) ternary = false;
      magnitudes[row * blocks + block] = magnitude;
    }
  };
  // Nearly every dense matrix ends here, before any thread is woken.
  scan(0, 0);
  if (ternary) parallel_for(default_threads(), matrix.size(0), scan);
  return ternary;
}

std::optional<CodeMatrix> find_trits_in_blocks(const Tensor& matrix, int64_t width, Match match) {
  CodeMatrix trits = signs_of(matrix);
  if (matrix.elements() == 0) return trits;
  const int64_t rows = matrix.size(0);
  const int64_t blocks = ceil_div(matrix.size(1), width);
  const Array memory = Array::allocate(Context(), DType::kF32, {rows, blocks});
  const std::span magnitudes(static_cast<float*>(memory.view.data()), rows * blocks);
  const bool ternary = visit_float(matrix.dtype(), [&]<class T>(T) {
    return find_block_magnitudes<T>(matrix, width, match, magnitudes.data());
  });
  if (!ternary) return std::nullopt;
  std::optional<GroupScales> scales = fewest_scales(magnitudes, matrix.shape(), width);
  if (!scales) return std::nullopt;
  trits.scales = std::move(*scales);
  return trits;
}

// The first value that rules a matrix out, or else what is wrong with its shape.
struct Fault {
  std::string text;
  bool is_finite = true;
};

template <class T>
Fault find_fault(const Tensor& matrix, Match match) {
  for (int64_t row = 0; row < matrix.size(0); ++row) {
    std::vector<T> room;
    const RowBits<T> bits(matrix, row, room);
    for (int64_t first = 0; first < matrix.size(1); first += kScaleGroupMultiple) {
      const auto holds_up_to = [&](int64_t last) {
        return std::isfinite(match == Match::kExact ? bits.shared_magnitude(first, last)
                                                    : bits.commoner_magnitude(first, last));
      };
      if (holds_up_to(std::min(first + kScaleGroupMultiple, matrix.size(1)))) continue;
      int64_t column = first;
      while (holds_up_to(column + 1)) ++column;
      const float value = RowBits<T>::value(bits[column]);
      const Dims place{row, column};
      if (!std::isfinite(value)) return {concat("holds ", value, " at ", place), false};
      return {concat(place, " is ", value, " beside values of ±",
                     bits.commoner_magnitude(first, column))};
    }
  }
  return {concat("a row has several magnitudes, and its ", matrix.size(1),
                 " columns do not divide into groups of ", kScaleGroupMultiple)};
}

// In a row of ordinary weights, about one neighbour in a hundred is this near.
template <class T>
bool row_looks_ternary(const Tensor& matrix, int64_t row) {
  constexpr float kNear = 0x1p-6F;
  constexpr int64_t kLeastWeights = 16;
  std::vector<T> room;
  const RowBits<T> bits(matrix, row, room);
  int64_t weights = 0;
  int64_t near = 0;
  float previous = 0;
  for (int64_t column = 0; column < matrix.size(1); ++column) {
    const float magnitude = std::abs(RowBits<T>::value(bits[column]));
    if (magnitude == 0) continue;
    ++weights;
    near += int{std::abs(magnitude - previous) <= kNear * magnitude};
    previous = magnitude;
  }
  return weights >= kLeastWeights && 4 * near >= 3 * weights;
}

template <class T>
std::optional<std::vector<float>> column_magnitudes(const Tensor& matrix) {
  using Row = RowBits<T>;
  std::vector<typename Row::Bits> seen(matrix.size(1));
  for (int64_t row = 0; row < matrix.size(0); ++row) {
    std::vector<T> room;
    const Row bits(matrix, row, room);
    typename Row::Bits strays = 0;
    for (int64_t column = 0; column < std::ssize(seen); ++column) {
      strays |= Row::differs(Row::magnitude(bits[column]), seen[column]);
      seen[column] |= Row::magnitude(bits[column]);
    }
    if (strays != 0) return std::nullopt;
  }
  std::vector<float> scales(seen.size());
  std::ranges::transform(seen, scales.begin(), Row::value);
  if (!std::ranges::all_of(scales, [](float scale) { return std::isfinite(scale); })) {
    return std::nullopt;
  }
  return scales;
}

template <class T>
void read_signs(const Tensor& matrix, int64_t row, int8_t* trits) {
  std::vector<T> room;
  const RowBits<T> bits(matrix, row, room);
  const int64_t columns = matrix.size(1);
  for (int64_t column = 0; column < columns; ++column) {
    const auto value = bits[column];
    trits[column] =
        static_cast<int8_t>(int{RowBits<T>::magnitude(value) != 0} * (value < 0 ? -1 : 1));
  }
}

}  // namespace

CodeMatrix signs_of(const Tensor& matrix) {
  const auto read_row = [=](int64_t row, int8_t* trits) {
    visit_float(matrix.dtype(), [&]<class T>(T) { read_signs<T>(matrix, row, trits); });
  };
  return {matrix.size(0), matrix.size(1), read_row};
}

std::optional<CodeMatrix> find_trits(const Tensor& matrix) {
  return find_trits_in_blocks(matrix, kScaleGroupMultiple, Match::kExact);
}

CodeMatrix trits_of_dense(const std::string& what, const Tensor& matrix) {
  if (std::optional<CodeMatrix> trits = find_trits(matrix)) return std::move(*trits);
  const Fault fault =
      visit_float(matrix.dtype(), [&]<class T>(T) { return find_fault<T>(matrix, Match::kExact); });
  fail(what, fault.is_finite ? " is not ternary: " : " ", fault.text);
}

std::optional<CodeMatrix> find_trits_within_a_step(const Tensor& matrix) {
  // The wider group comes first, or its two halves might keep different magnitudes.
  for (const int64_t width : {2 * kScaleGroupMultiple, kScaleGroupMultiple}) {
    if (matrix.size(1) % width != 0) continue;
    if (auto trits = find_trits_in_blocks(matrix, width, Match::kWithinAStep)) return trits;
  }
  return find_trits_in_blocks(matrix, matrix.size(1), Match::kWithinAStep);
}

bool looks_ternary(const Tensor& matrix) {
  return visit_float(matrix.dtype(), [&]<class T>(T) {
    const bool first = row_looks_ternary<T>(matrix, 0);
    if (first == row_looks_ternary<T>(matrix, matrix.size(0) / 2)) return first;
    return row_looks_ternary<T>(matrix, matrix.size(0) - 1);
  });
}

std::string explain_no_trits(const Tensor& matrix) {
  const Fault fault = visit_float(
      matrix.dtype(), [&]<class T>(T) { return find_fault<T>(matrix, Match::kWithinAStep); });
  return fault.is_finite ? fault.text : "it " + fault.text;
}

std::optional<std::vector<float>> find_column_scales(const Tensor& matrix) {
  return visit_float(matrix.dtype(), [&]<class T>(T) { return column_magnitudes<T>(matrix); });
}

}  // namespace trine
