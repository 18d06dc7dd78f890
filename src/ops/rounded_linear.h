// The two ops of a ternary layer in training on a GPU. Unlike TernaryWeight::quantize they neither
// allocate nor wait, so a CUDA graph can hold them.
#pragma once

#include <cstddef>
#include <optional>

#include "trine/context.h"
#include "trine/tensor.h"

namespace trine {

// The activations [M, K] of a layer, quantised by BitNet's rule.
struct QuantizedRows {
  Tensor codes;  // Contiguous int8, with each row padded to a multiple of 128.
  Tensor units;  // Contiguous f32 [M]: the value of a code of 1.
};

void quantize_rows(const Context& context, const Tensor& x, const QuantizedRows& out);

// Rounds a float weight [N, K] by the absmean rule, and multiplies x by it into out, [M, N]. The
// rule's scale goes to `scale`, f32 [].
void rounded_linear(const Context& context, const QuantizedRows& x, const Tensor& weight,
                    const std::optional<Tensor>& bias, const Tensor& out, const Tensor& scale,
                    Scratch scratch);
size_t rounded_linear_scratch(const Context& context, const Tensor& weight);

}  // namespace trine
