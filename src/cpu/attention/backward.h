// Attention's backward pass on the CPU. core/attention_backward_params.h has its arithmetic.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/attention_backward_params.h"

namespace trine::cpu {

struct Cpu;

// `rows` counts the call's (query, head) pairs.
size_t attention_backward_scratch(const Cpu& cpu, int64_t rows, int dim);
void attention_backward(const Cpu& cpu, const AttentionBackwardParams& params, std::byte* scratch);

}  // namespace trine::cpu
