// The checked arguments of attention's backward pass, and the arithmetic that both devices share.
//
// With P = softmax(S) and O = P V, the gradients are
//
//   dV = P^T dO,   dS = P * (dO V^T - delta),   dQ = scale * dS K,   dK = scale * dS^T Q,
//
// where a row's delta is the sum of dO * O, less the gradient of its LSE. P is never stored.
// Kernels find it again, a block at a time, as exp(S - LSE).
#pragma once

#include "core/params.h"

namespace trine {

struct AttentionBackwardParams {
  TRINE_HOST_DEVICE bool is_packed() const { return forward.q_starts.data != nullptr; }
  TRINE_HOST_DEVICE int heads() const { return forward.kv_heads * forward.group; }
  // The size of the batch axis, which is 1 for a packed batch.
  TRINE_HOST_DEVICE int outer() const { return is_packed() ? 1 : forward.seqs; }
  // The (query, head) pairs of the whole call.
  TRINE_HOST_DEVICE int64_t rows() const { return int64_t{outer()} * heads() * forward.queries; }

  AttentionParams forward;  // Its out and lse are only read.
  Heads out_gradient;
  Heads lse_gradient;  // May be absent.
  Heads q_gradient, k_gradient, v_gradient;
  Heads sinks_gradient;  // May be absent. It has only the head axis.
};

// The mask of one sequence, as a band around the diagonal: row i meets those of the columns from
// i + low to i + high that exist.
struct Band {
  // The rows are queries, and the columns keys.
  TRINE_HOST_DEVICE static Band of(const AttentionParams& params, int queries, int keys) {
    if (!params.causal) return {-queries, keys};
    const int window = params.window < keys ? params.window : keys;
    const int ahead = params.ahead < queries ? params.ahead : queries;
    return {keys - queries - window + 1, keys - queries + ahead};
  }

  TRINE_HOST_DEVICE Band transposed() const { return {-high, -low}; }

  int low;
  int high;
};

}  // namespace trine
