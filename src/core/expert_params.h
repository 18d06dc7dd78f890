// The checked arguments of the ops of a mixture of experts.
#pragma once

#include <cstdint>
#include <cstring>

#include "core/params.h"

namespace trine {

// Rows starts[e] to starts[e + 1] of x go through expert e, and later rows give 0.
//
// The experts lie one after another, as the rows of one tall matrix. A packed expert keeps its
// padding there. A dense one has kDenseBits and no padding, whatever its type.
struct GroupedLinearParams {
  TRINE_HOST_DEVICE bool is_dense() const { return layer.weight.bits == kDenseBits; }
  // The weight of an expert. A packed one may start at any multiple of kPackedRowMultiple.
  TRINE_HOST_DEVICE WeightPanels weight_from(int64_t expert, int64_t row = 0) const {
    WeightPanels weight = layer.weight;
    const int64_t first = expert * weight.padded_rows + row;
    if (is_dense()) {
      weight.data += first * weight.columns * (dense_type == DType::kF32 ? 4 : 2);
    } else {
      weight.data += first / kPanelRows * weight.panel_bytes();
      weight.scales = weight.entry(first / kPanelRows, 0);
    }
    weight.rows -= row;
    weight.padded_rows -= row;
    return weight;
  }

  PackedLinearParams layer;  // All of x [M, K] and out [M, N], and the first expert.
  Indices starts;
  int experts = 0;
  DType dense_type = DType::kF32;
};

inline constexpr int kMaxRoutedExperts = 4096;

// Chooses each token's experts, and sorts the (token, choice) pairs by expert. A pair's place in
// that order is its row in the grouped products. All the arrays are dense.
struct RouteParams {
  // Orders a token's experts by logit, and equal ones by lowest index. Even NaN has its place, so
  // the choices are always distinct experts.
  TRINE_HOST_DEVICE uint64_t rank_of(int64_t token, int expert) const {
    uint32_t bits = 0;
    memcpy(&bits, logits + token * experts + expert, sizeof(bits));
    bits = (bits >> 31U) != 0 ? 0 - bits : bits | 1U << 31U;
    return uint64_t{bits} << 32U | ~static_cast<uint32_t>(expert);
  }
  TRINE_HOST_DEVICE static int expert_of(uint64_t rank) {
    return static_cast<int>(~static_cast<uint32_t>(rank));
  }

  const float* logits = nullptr;  // [tokens, experts]
  float* shares = nullptr;        // [tokens, chosen]: the softmax of the logits.
  int32_t* rows = nullptr;        // [tokens, chosen]
  int32_t* row_tokens = nullptr;  // [tokens * chosen]
  int32_t* starts = nullptr;      // [experts + 1]
  int tokens = 0;
  int experts = 0;
  int chosen = 0;
  bool normalised = false;  // Whether the softmax is over the chosen experts alone.
};

// Adds each token's results to its row of `sum`, times their shares and in the order of its
// choices.
struct MixParams {
  Rows results, sum;
  const float* shares = nullptr;
  const int32_t* rows = nullptr;
  int chosen = 0;
};

}  // namespace trine
