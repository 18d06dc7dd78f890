#pragma once

#include <string>

#include "io/checkpoint.h"
#include "models/spec.h"
#include "quant/host_linear.h"

namespace trine {

// Reads a layer that quantization_config converts. Its matrix is the tensor `weight`, of this
// width.
HostLinear read_bitnet_layer(Checkpoint& checkpoint, const Quantization& quantization,
                             const LinearSpec& spec, const std::string& weight, int64_t columns);

}  // namespace trine
