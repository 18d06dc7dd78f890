// Changes to a linear layer on the host that keep its format, whichever that is.
#pragma once

#include <cstdint>
#include <functional>

#include "quant/host_linear.h"

namespace trine {

// Row i, with its bias, becomes what row source(i) was. Dense floats are copied, and codes are not.
void reorder_rows(const std::function<int64_t(int64_t)>& source, HostLinear& layer);

// Multiplies the matrix, and not the bias.
void scale_matrix(float factor, HostLinear& layer);

}  // namespace trine
