// The choice of attention kernels and grids, from shapes alone.
//
// A block takes a tile of rows: (query, head) pairs of one sequence that share a KV head, heads
// innermost, so that the group reads its keys once. When tiles are few, the keys of each are split
// among several blocks, and the last to end merges their softmax states. With q_starts the lengths
// are known only on the device, so there are two passes, and each block finds out whether its
// sequence belongs to its pass.
#pragma once

#include <array>
#include <cstddef>

#include "core/params.h"
#include "cuda/runtime/facts.h"

namespace trine::cuda {

enum class AttentionKernel {
  kGeneral,  // Any strides and types, in f32 arithmetic.
  kNarrow,   // Tensor cores; the warps share 16 rows and divide the keys.
  kWide,     // Tensor cores; the warps share the keys and divide the rows.
};

// Kernels are compiled for these sizes of head, and pad the others with zeros.
TRINE_HOST_DEVICE constexpr int padded_dim(int dim) {
  return dim <= 64 ? 64 : dim <= 128 ? 128 : 256;
}

TRINE_HOST_DEVICE constexpr int tile_rows(AttentionKernel kernel, int dim) {
  if (kernel == AttentionKernel::kWide) return dim <= 128 ? 128 : 64;
  return kernel == AttentionKernel::kNarrow ? 16 : 32;
}

// A split leaves, for each row, its weighted values, and then its largest score and its sum.
TRINE_HOST_DEVICE constexpr int partial_floats(int dim) { return padded_dim(dim) + 4; }
inline constexpr int kMaxPartialRows = 16384;
inline constexpr int kMinSplitKeys = 128;

struct AttentionPass {
  AttentionKernel kernel = AttentionKernel::kGeneral;
  // The short pass takes the sequences of up to max_short queries, and has `tiles` tiles for each
  // (sequence, KV head). The long pass takes the others and the padding, and has `tiles` tiles for
  // each KV head.
  bool is_long = false;
  int max_short = 0;
  int units = 0;
  int tiles = 0;
  int splits = 1;
};

// A pass with no units is not launched.
std::array<AttentionPass, 2> plan_attention(const AttentionParams& params,
                                            const DeviceFacts& facts);

size_t attention_scratch(int dim);

}  // namespace trine::cuda
