#include "quant/host_linear.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/overloaded.h"
#include "quant/ternary_floats.h"

namespace trine {
namespace {

std::optional<HostLinear> with_input_scales(const Array& floats) {
  std::optional<std::vector<float>> scales = find_column_scales(floats.view);
  if (!scales) return std::nullopt;
  // The matrix keeps a power of two, so that a scaled input stays within the range of f16.
  int exponent = 0;
  std::frexp(std::ranges::max(*scales), &exponent);
  const float unit = std::ldexp(1.0F, exponent);
  constexpr float kLeastScale = 0x1p-8F;
  for (float& scale : *scales) {
    if (scale != 0 && scale / unit < kLeastScale) return std::nullopt;
    scale /= unit;
  }
  CodeMatrix signs = signs_of(floats.view);
  signs.scales.values = {unit};
  return HostLinear{
      .matrix = std::move(signs), .stored = floats, .input_scales = std::move(*scales)};
}

}  // namespace

HostLinear HostLinear::smallest(const Array& floats, bool is_table) {
  if (std::optional<CodeMatrix> trits = find_trits(floats.view)) {
    return {.matrix = std::move(*trits), .stored = floats};
  }
  if (std::optional<HostLinear> scaled = is_table ? std::nullopt : with_input_scales(floats)) {
    return std::move(*scaled);
  }
  if (std::optional<CodeMatrix> trits = find_trits_within_a_step(floats.view)) {
    return {.matrix = std::move(*trits), .stored = floats};
  }
  return dense(floats);
}

Dims HostLinear::shape() const {
  return std::visit(
      Overloaded{[](const Array& floats) { return floats.view.shape(); },
                 [](const CodeMatrix& trits) { return Dims{trits.rows, trits.columns}; }},
      matrix);
}

}  // namespace trine
