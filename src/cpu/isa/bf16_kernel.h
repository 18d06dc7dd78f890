// The interface of a micro-kernel that multiplies dense bf16 weights by bf16 activations on a
// matrix unit. Targets without one widen both to f32.
#pragma once

#include <cstdint>

#include "core/floats.h"

namespace trine::cpu {

// The weight rows in one task of the dense layer.
inline constexpr int64_t kDenseRows = 48;
inline constexpr int64_t kBf16GroupTokens = 16;
inline constexpr int64_t kBf16StepColumns = 32;

// One call sets sums[token * kDenseRows + row] for up to kDenseRows rows. A sum's bits depend only
// on its own row and token.
//
// The tokens come in groups of `group_tokens`. A group is laid out as [columns / 2, group_tokens,
// 2], with zeros up to a multiple of kBf16StepColumns.
struct Bf16Block {
  const BF16* weight;
  int64_t weight_stride;
  int64_t rows;
  int64_t columns;
  const BF16* x;
  int64_t group_tokens;
  int64_t tokens;
  float* sums;
};

}  // namespace trine::cpu
