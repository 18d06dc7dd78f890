#include "models/ternary_layer.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/fail.h"
#include "quant/ternary_floats.h"

namespace trine {
namespace {

using Storage = Quantization::Storage;

std::vector<float> read_floats(Checkpoint& checkpoint, const std::string& name, const Dims& shape) {
  const Array converted =
      upload_as(Context(), checkpoint.take_floats(name, shape).view, DType::kF32);
  const auto* values = static_cast<const float*>(converted.view.data());
  return {values, values + converted.view.elements()};
}

std::vector<float> read_bias(Checkpoint& checkpoint, const Module& module) {
  if (!module.biased) return {};
  return read_floats(checkpoint, module.name + ".bias", {module.rows});
}

Tensor float_weight(Checkpoint& checkpoint, const Module& module) {
  return checkpoint.take_floats(module.weight, {module.rows, module.columns}).view;
}

TritMatrix stored_trits(Checkpoint& checkpoint, Storage storage, const Module& module) {
  const std::string label = checkpoint.label(module.weight);
  if (storage == Storage::kMasterWeights) {
    return trits_by_abs_mean(label, float_weight(checkpoint, module));
  }
  const Tensor stored = checkpoint.take(module.weight).view;
  if (stored.dtype() == DType::kU8) {
    if (module.rows % 4 != 0) {
      fail(label, " is packed, but its ", module.rows, " rows are not fours");
    }
    checkpoint.expect_shape(module.weight, stored, {module.rows / 4, module.columns});
    return trits_of_packed(label, stored, PackedFormat::kHf);
  }
  if (storage == Storage::kDividingScale) {
    fail(label, " must be packed uint8 by config.json, got ", stored.dtype());
  }
  TritMatrix matrix = trits_of_dense(label, float_weight(checkpoint, module));
  if (matrix.scales.groups() > 1) fail(label, " is not ternary: a row has several magnitudes");
  return matrix;
}

}  // namespace

TernaryLayer read_bitnet_layer(Checkpoint& checkpoint, Storage storage, const Module& module) {
  TernaryLayer layer{module, stored_trits(checkpoint, storage, module), Activations::kInt8,
                     read_bias(checkpoint, module)};
  if (storage == Storage::kMasterWeights) return layer;

  const std::string name = module.name + ".weight_scale";
  const Dims shape = checkpoint.take(name).view.rank() == 0 ? Dims() : Dims{1};
  const float stored = read_floats(checkpoint, name, shape).front();
  const float scale = storage == Storage::kDividingScale ? 1 / stored : stored;
  if (!std::isfinite(scale)) fail(checkpoint.label(name), " is ", stored, ", which is no scale");
  for (float& value : layer.matrix.scales.values) value *= scale;
  if (storage == Storage::kMultiplyingScale) {
    // This class scales after adding its bias.
    for (float& value : layer.bias) value *= scale;
  }
  return layer;
}

std::optional<TernaryLayer> find_ternary_layer(Checkpoint& checkpoint, const Module& module) {
  const Tensor weight = float_weight(checkpoint, module);
  if (std::optional<TritMatrix> trits = find_trits(weight)) {
    return TernaryLayer{module, std::move(*trits), Activations::kFloat,
                        read_bias(checkpoint, module)};
  }
  std::optional<std::vector<float>> scales = find_column_scales(weight);
  if (!scales) return std::nullopt;
  // The matrix keeps a power of two, so that a scaled input stays within the range of f16.
  const float largest = std::ranges::max(*scales);
  int exponent = 0;
  std::frexp(largest, &exponent);
  const float unit = std::ldexp(1.0F, exponent);
  constexpr float kLeastScale = 0x1p-8F;
  for (float& scale : *scales) {
    if (scale != 0 && scale / unit < kLeastScale) return std::nullopt;
    scale /= unit;
  }
  TritMatrix matrix = signs_of(weight);
  matrix.scales.values = {unit};
  return TernaryLayer{module, std::move(matrix), Activations::kFloat, read_bias(checkpoint, module),
                      std::move(*scales)};
}

}  // namespace trine
