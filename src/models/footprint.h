#pragma once

#include <cstddef>

#include "models/checkpoint.h"
#include "models/config.h"

namespace trine {

// The least memory that the weights will take on the device, from their shapes and a few rows of
// each. It leaves out scales and padding.
size_t least_weight_bytes(const Config& config, const Checkpoint& checkpoint, Device device,
                          DType dtype);

}  // namespace trine
