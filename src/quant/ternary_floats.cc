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

  // Nonzero if both magnitudes are, and they are not the same.
  static Bits differs(Bits a, Bits b) { return static_cast<Bits>((a != 0) & (b != 0) & (a != b)); }

 private:
  const T* data_;
};

// Fills in the magnitude of each run of kScaleGroupMultiple columns, unless some run has none.
template <class T>
bool find_block_magnitudes(const Tensor& matrix, int64_t blocks, float* magnitudes) {
  std::atomic<bool> ternary = true;
  const auto scan = [&](int64_t row, int) {
    if (!ternary) return;
    std::vector<T> room;
    const RowBits<T> bits(matrix, row, room);
    for (int64_t block = 0; block < blocks && ternary; ++block) {
      const int64_t first = block * kScaleGroupMultiple;
      const float magnitude =
          bits.shared_magnitude(first, std::min(first + kScaleGroupMultiple, matrix.size(1)));
      if (!std::isfinite(magnitude)) ternary = false;
      magnitudes[row * blocks + block] = magnitude;
    }
  };
  // Nearly every dense matrix ends here, before any thread is woken.
  scan(0, 0);
  if (ternary) parallel_for(default_threads(), matrix.size(0), scan);
  return ternary;
}

// One magnitude for each run of `run` blocks, or nothing if some run has two.
std::vector<float> merge_runs(std::span<const float> magnitudes, int64_t run) {
  std::vector<float> merged;
  for (; !magnitudes.empty(); magnitudes = magnitudes.subspan(run)) {
    float seen = 0;
    for (const float magnitude : magnitudes.first(run)) {
      if (seen == 0) seen = magnitude;
      if (magnitude != 0 && magnitude != seen) return {};
    }
    merged.push_back(seen);
  }
  return merged;
}

std::optional<GroupScales> coarsest_scales(const Tensor& matrix) {
  if (matrix.elements() == 0) return GroupScales{};
  const int64_t rows = matrix.size(0);
  const int64_t blocks = ceil_div(matrix.size(1), kScaleGroupMultiple);
  const Array memory = Array::allocate(Context(), DType::kF32, {rows, blocks});
  const std::span magnitudes(static_cast<float*>(memory.view.data()), rows * blocks);
  const bool ternary = visit_float(matrix.dtype(), [&]<class T>(T) {
    return find_block_magnitudes<T>(matrix, blocks, magnitudes.data());
  });
  if (!ternary) return std::nullopt;
  return fewest_scales(magnitudes, matrix.shape());
}

template <class T>
[[noreturn]] void explain_refusal(const std::string& what, const Tensor& matrix) {
  for (int64_t row = 0; row < matrix.size(0); ++row) {
    std::vector<T> room;
    const RowBits<T> bits(matrix, row, room);
    float seen = 0;
    for (int64_t column = 0; column < matrix.size(1); ++column) {
      const float value = RowBits<T>::value(bits[column]);
      if (!std::isfinite(value)) fail(what, " holds ", value, " at [", row, ", ", column, "]");
      if (seen == 0 || column % kScaleGroupMultiple == 0) seen = std::abs(value);
      if (value != 0 && std::abs(value) != seen) {
        fail(what, " is not ternary: [", row, ", ", column, "] is ", value, " beside values of ±",
             seen);
      }
    }
  }
  fail(what, " is not ternary: a row has several magnitudes, and its ", matrix.size(1),
       " columns do not divide into groups of ", kScaleGroupMultiple);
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

std::optional<GroupScales> fewest_scales(std::span<const float> magnitudes, const Dims& shape) {
  const int64_t rows = shape[0];
  const int64_t blocks = ceil_div(shape[1], kScaleGroupMultiple);
  if (auto one = merge_runs(magnitudes, rows * blocks); !one.empty()) {
    return GroupScales{{}, std::move(one)};
  }
  if (auto each = merge_runs(magnitudes, blocks); !each.empty()) {
    return GroupScales{{rows}, std::move(each)};
  }
  if (shape[1] % kScaleGroupMultiple != 0) return std::nullopt;
  for (int64_t run = blocks / 2; run > 1; --run) {
    if (blocks % run != 0) continue;
    if (auto groups = merge_runs(magnitudes, run); !groups.empty()) {
      return GroupScales{{rows, blocks / run}, std::move(groups)};
    }
  }
  return GroupScales{{rows, blocks}, {magnitudes.begin(), magnitudes.end()}};
}

CodeMatrix signs_of(const Tensor& matrix) {
  const auto read_row = [=](int64_t row, int8_t* trits) {
    visit_float(matrix.dtype(), [&]<class T>(T) { read_signs<T>(matrix, row, trits); });
  };
  return {matrix.size(0), matrix.size(1), read_row};
}

std::optional<CodeMatrix> find_trits(const Tensor& matrix) {
  std::optional<GroupScales> scales = coarsest_scales(matrix);
  if (!scales) return std::nullopt;
  CodeMatrix trits = signs_of(matrix);
  trits.scales = std::move(*scales);
  return trits;
}

CodeMatrix trits_of_dense(const std::string& what, const Tensor& matrix) {
  if (std::optional<CodeMatrix> trits = find_trits(matrix)) return std::move(*trits);
  return visit_float(matrix.dtype(),
                     [&]<class T>(T) -> CodeMatrix { explain_refusal<T>(what, matrix); });
}

std::optional<std::vector<float>> find_column_scales(const Tensor& matrix) {
  return visit_float(matrix.dtype(), [&]<class T>(T) { return column_magnitudes<T>(matrix); });
}

}  // namespace trine
