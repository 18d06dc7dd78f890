// Chooses the attention kernels and their grids on the host, from shapes alone.
//
// The query heads of a GQA group are packed into the rows of one matrix, so that the group reads
// its keys once. A row is thus a (query, head) pair, with heads innermost, and a block works on a
// tile of rows of one sequence and one KV head.
//
// A sequence is called short if it has few queries, however many keys it has. Short sequences go to
// the decode kernel (decode.cuh), which splits their keys among blocks as flash-decoding does. The
// others go to a prefill kernel (sm80.cuh or sm90.cuh), which does not. In a variable-length batch
// (one with q_starts) only the device knows which sequences are short, so both kernels run and each
// skips the other's sequences.
//
// A head is called wide if K or V has more than 256 channels, as in latent attention. Its rows fit
// in no one warp's registers, so both kernels then take the main loop of wide.cuh.
#pragma once

#include <cstddef>

#include "core/params.h"
#include "cuda/runtime/facts.h"

namespace trine::cuda {

// The type of K and V in shared memory. kF32 is the fallback, which converts from any type and any
// strides.
enum class KeyType { kF16, kBF16, kFp8, kF32 };

// Whether keys and queries are both f16 or both bf16, so that tensor cores take them unconverted.
TRINE_HOST_DEVICE constexpr bool is_halves(KeyType type) {
  return type == KeyType::kF16 || type == KeyType::kBF16;
}

inline constexpr int kWideDim = 640;
static_assert(kWideDim >= kMaxKeyDim);

// The kernels are compiled for these head sizes, and pad any other with zeros. Here and below,
// `dim` is the larger of K's and V's.
TRINE_HOST_DEVICE constexpr int padded_dim(int dim) {
  return dim <= 64 ? 64 : dim <= 128 ? 128 : dim <= kMaxHeadDim ? kMaxHeadDim : kWideDim;
}

// The rows in a tile of the decode kernel, which is the height of one mma.
inline constexpr int kDecodeRows = 16;

constexpr int sm80_tile_rows(KeyType type, int dim) {
  if (dim > kMaxHeadDim) return kDecodeRows;
  return (dim <= 128 ? 128 : 64) / (type == KeyType::kF32 ? 2 : 1);
}
constexpr int sm90_tile_rows(int dim) { return dim <= 64 ? 192 : 128; }
// Hopper's prefill kernel has one more form, for DeepSeek's heads of 192 with values of 128.
constexpr bool has_narrow_values(int key_dim, int value_dim) {
  return key_dim > 128 && key_dim <= 192 && value_dim <= 128;
}
constexpr int sm90_block_keys(int key_dim, int value_dim) {
  return key_dim <= 192 && value_dim <= 128 ? 128 : 64;
}

// A part is one split of a sequence's keys. Its partial result for one row is the unnormalised
// output, followed by the softmax's maximum and sum, and padded to a multiple of 16 bytes.
TRINE_HOST_DEVICE constexpr int partial_floats(int dim) { return padded_dim(dim) + 4; }
inline constexpr int kMaxInvariantParts = 16;
// How many partial results, of kDecodeRows rows each, scratch holds for each block.
TRINE_HOST_DEVICE constexpr int partial_slots(bool batch_invariant) {
  return batch_invariant ? kMaxInvariantParts + 1 : 2;
}

// The decode grid is made of teams of blocks. The teams divide the keys of the whole batch among
// them (decode_shares.cuh). The blocks of a team work on the same keys, for different KV heads and
// row tiles, so that they read the same pages at the same time.
struct DecodePlan {
  int teams = 0;  // 0: not launched.
  int team_blocks = 0;
  int row_tiles = 0;
  // If `teams` is a multiple of the batch size, this is the number of teams for each sequence, and
  // otherwise 1. It lets sequences of equal length get whole teams.
  int sequence_teams = 1;
};

struct PrefillPlan {
  int blocks = 0;  // 0: not launched.
  bool sm90 = false;
  int tile_rows = 0;
  // A unit is one KV head of one sequence or, with q_starts, one KV head of all the sequences. It
  // has `unit_tiles` tiles, some of which may turn out to be empty.
  int units = 0;
  int unit_tiles = 0;
  // Tiles are scheduled in sections of this many units, so that their K and V are reused from L2.
  int section_units = 0;
  int box_keys = 0;  // The keys in one TMA copy, or 0 if the page size does not suit TMA.
};

struct AttentionPlan {
  KeyType key_type = KeyType::kF32;
  bool vector_keys = false;  // Whether K and V are copied unconverted, 16 bytes at a time.
  bool v_within_k = false;   // Whether V is the first channels of K, so that one load serves both.
  int max_short = 0;         // The most queries in a short sequence.
  DecodePlan decode;
  PrefillPlan prefill;
};

// Whether a kernel must check that the scales are 1. The host cannot read an array.
template <class Params>
bool has_unchecked_scales(const Params& params, DType cache) {
  return cache != DType::kF8E4M3 &&
         (params.k_scale.data != nullptr || params.v_scale.data != nullptr);
}

AttentionPlan plan_attention(const AttentionParams& params, const DeviceFacts& facts);

// Scratch holds the partial results and then, for wide heads, this many bytes for each block.
inline constexpr int kPendingMergeBytes = 128;
size_t partials_bytes(int dim, bool batch_invariant, const DeviceFacts& facts);
size_t attention_scratch(int dim, bool batch_invariant, const DeviceFacts& facts);

}  // namespace trine::cuda
