#include "models/bitnet_layer.h"

#include <cmath>
#include <utility>

#include "core/fail.h"
#include "quant/ternary_floats.h"

namespace trine {
namespace {

using Storage = Quantization::Storage;

bool is_packed(Checkpoint& checkpoint, const std::string& weight) {
  return checkpoint.take(weight).view.dtype() == DType::kU8;
}

CodeMatrix packed_trits(Checkpoint& checkpoint, const std::string& weight, const Dims& shape) {
  const std::string label = checkpoint.label(weight);
  const Tensor stored = checkpoint.take(weight).view;
  if (!is_packed(checkpoint, weight)) {
    fail(label, " must be packed uint8 by config.json, got ", stored.dtype());
  }
  if (shape[0] % 4 != 0) fail(label, " is packed, but its ", shape[0], " rows are not fours");
  checkpoint.expect_shape(weight, {shape[0] / 4, shape[1]});
  return trits_of_packed(label, stored, PackedFormat::kHf);
}

CodeMatrix unpacked_trits(Checkpoint& checkpoint, const std::string& weight, const Dims& shape) {
  const std::string label = checkpoint.label(weight);
  CodeMatrix matrix = trits_of_dense(label, checkpoint.take_floats(weight, shape).view);
  if (matrix.scales.groups() > 1) fail(label, " is not ternary: a row has several magnitudes");
  return matrix;
}

// Returns the factor that the layer's weight_scale stands for.
float read_scale(Checkpoint& checkpoint, const std::string& module, bool divides) {
  const std::string name = module + ".weight_scale";
  const Dims shape = checkpoint.take(name).view.rank() == 0 ? Dims() : Dims{1};
  const float stored = checkpoint.copy_floats(name, shape).front();
  const float scale = divides ? 1 / stored : stored;
  if (!std::isfinite(scale)) fail(checkpoint.label(name), " is ", stored, ", which is no scale");
  return scale;
}

}  // namespace

HostLinear read_bitnet_layer(Checkpoint& checkpoint, const Quantization& quantization,
                             const LinearSpec& spec, const std::string& weight, int64_t columns) {
  const Dims shape{spec.rows, columns};
  CodeMatrix trits;
  float scale = 1;
  float bias_scale = 1;
  switch (quantization.storage) {
    case Storage::kDividingScale:
      trits = packed_trits(checkpoint, weight, shape);
      scale = read_scale(checkpoint, spec.module, /*divides=*/true);
      break;
    case Storage::kMultiplyingScale:
      trits = is_packed(checkpoint, weight) ? packed_trits(checkpoint, weight, shape)
                                            : unpacked_trits(checkpoint, weight, shape);
      // This class applies its scale after it has added its bias.
      scale = bias_scale = read_scale(checkpoint, spec.module, /*divides=*/false);
      break;
    case Storage::kMasterWeights:
      trits =
          trits_by_abs_mean(checkpoint.label(weight), checkpoint.take_floats(weight, shape).view);
      break;
  }
  for (float& value : trits.scales.values) value *= scale;

  HostLinear layer{std::move(trits), checkpoint.take(weight), Activations::kInt8};
  if (spec.has_bias) layer.bias = checkpoint.copy_floats(spec.module + ".bias", {spec.rows});
  for (float& value : layer.bias) value *= bias_scale;
  if (quantization.norm_epsilon) {
    layer.norm = {checkpoint.copy_floats(spec.module + ".rms_norm.weight", {columns}),
                  *quantization.norm_epsilon};
  }
  return layer;
}

}  // namespace trine
