// The CPU kernels of a mixture of experts.
#pragma once

#include <cstddef>

#include "core/expert_params.h"
#include "cpu/kernels.h"

namespace trine::cpu {

size_t grouped_linear_scratch(const Cpu& cpu, const GroupedLinearParams& params);
// It checks `starts` before it writes anything.
void grouped_linear(const Cpu& cpu, const GroupedLinearParams& params, std::byte* scratch);
void route(const Cpu& cpu, const RouteParams& params);
void mix(const Cpu& cpu, const MixParams& params);

}  // namespace trine::cpu
