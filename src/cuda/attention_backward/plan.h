// Chooses the kernel of attention's backward pass and its grid, on the host.
//
// FlashAttention adds up dQ with atomics, in whatever order its blocks arrive. Here every row of a
// gradient has one block that owns it, so the bits are the same on every run and no block waits for
// another. The price is that S and dO V^T are computed for each side: seven products and not five.
//
// The two sides mirror each other. A block owns a tile of rows of one head, and streams the rows of
// the other side past them, a block of rows at a time.
//
//   Side      Owns     Streams                                  Adds up
//   queries   Q, dO    K, V                                     dQ += dS K
//   keys      K, V     Q, dO of each head of the GQA group      dK += dS^T Q, dV += P^T dO
#pragma once

#include <cstddef>

#include "core/attention_backward_params.h"
#include "cuda/attention/plan.h"

namespace trine::cuda {

inline constexpr int kSm90BackwardRows = 128;

// As many rows as leave shared memory for the streamed ones. `dim` is at most 256.
constexpr int sm80_backward_rows(KeyType type, int dim) {
  return (type == KeyType::kF32 ? (dim <= 64 ? 64 : 64 * 128 / dim) : (dim <= 128 ? 128 : 64));
}

// The tiles of one side. Units and sections are those of PrefillPlan, with the side's own heads.
struct SidePlan {
  TRINE_HOST_DEVICE int tiles() const { return units * unit_tiles; }

  int heads = 0;
  int units = 0;
  int unit_tiles = 0;
  int section_units = 1;
};

struct BackwardPlan {
  KeyType type = KeyType::kF32;  // Of all four inputs in shared memory. It is never fp8.
  bool sm90 = false;
  int tile_rows = 0;
  SidePlan queries, keys;
};

BackwardPlan plan_attention_backward(const AttentionBackwardParams& params,
                                     const DeviceFacts& facts);

// Scratch holds two floats for each of the call's (query, head) pairs, and then a flag.
constexpr size_t attention_backward_scratch(int64_t rows) {
  return 2 * sizeof(float) * rows + sizeof(int);
}

struct Gpu;
void attention_backward(const Gpu& gpu, const AttentionBackwardParams& params, std::byte* scratch);

}  // namespace trine::cuda
