#include "quant/layer_edits.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "core/overloaded.h"

namespace trine {
namespace {

using Source = std::function<int64_t(int64_t)>;

template <class T>
void gather_rows(const Source& source, int64_t rows, std::span<const T> from, T* to) {
  const size_t width = from.size() / rows;
  for (int64_t row = 0; row < rows; ++row) {
    std::ranges::copy(from.subspan(source(row) * width, width), to + row * width);
  }
}

void reorder(const Source& source, int64_t rows, std::vector<float>& values) {
  const std::vector<float> before = values;
  gather_rows<float>(source, rows, before, values.data());
}

}  // namespace

void reorder_rows(const Source& source, HostLinear& layer) {
  const int64_t rows = layer.shape()[0];
  reorder(source, rows, layer.bias);
  const auto copy_floats = [&](Array& floats) {
    const Array copy = Array::allocate_lasting(Context(), floats.view.dtype(), floats.view.shape());
    gather_rows<std::byte>(source, rows, floats.bytes(), copy.bytes().data());
    floats = copy;
  };
  const auto redirect_codes = [&](CodeMatrix& matrix) {
    matrix.read_row = [source, read = std::move(matrix.read_row)](int64_t row, int8_t* codes) {
      read(source(row), codes);
    };
    if (matrix.scales.shape.size() == 0) return;
    reorder(source, rows, matrix.scales.values);
    reorder(source, rows, matrix.scales.offsets);
  };
  std::visit(Overloaded{copy_floats, redirect_codes}, layer.matrix);
}

void scale_matrix(float factor, HostLinear& layer) {
  // Dense floats have no scales of their own, so their input takes the factor.
  const auto scale_input = [&](const Array& floats) {
    layer.input_scales.assign(floats.view.size(1), factor);
  };
  const auto scale_groups = [&](CodeMatrix& matrix) {
    for (float& value : matrix.scales.values) value *= factor;
    for (float& offset : matrix.scales.offsets) offset *= factor;
  };
  std::visit(Overloaded{scale_input, scale_groups}, layer.matrix);
}

}  // namespace trine
