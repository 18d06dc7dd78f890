#include "models/footprint.h"

#include <algorithm>

#include "core/floats.h"
#include "io/file_limits.h"
#include "quant/ternary_floats.h"

namespace trine {
namespace {

bool may_be_ternary(const Config& config, const std::string& name, const Tensor& matrix) {
  if (config.quantization && name != kEmbeddingTensor &&
      config.quantization->converts(name.substr(0, name.rfind('.')))) {
    return true;
  }
  if (matrix.size(1) > kMaxLayerWidth) return false;  // Too wide for a layer, and slow to sample.
  constexpr int64_t kSampledRows = 4;
  const Tensor sample = matrix.slice(0, 0, std::min(kSampledRows, matrix.size(0)));
  return find_trits(sample) || find_column_scales(sample);
}

}  // namespace

size_t least_weight_bytes(const Config& config, const Checkpoint& checkpoint, Device device,
                          DType dtype) {
  size_t bytes = 0;
  for (const auto& [name, array] : checkpoint.tensors()) {
    const Tensor& tensor = array.view;
    if (config.tied_head && name == kHeadTensor) continue;
    if (tensor.rank() != 2 || tensor.elements() == 0 || !is_float(tensor.dtype())) {
      bytes += array.bytes().size();
    } else if (may_be_ternary(config, name, tensor)) {
      bytes += tensor.elements() / 4;
    } else {
      bytes += tensor.elements() * size_of(device.is_cuda() ? dtype : tensor.dtype());
    }
  }
  return bytes;
}

}  // namespace trine
