// What each op hands to a back end: checked arguments as plain structs, safe to pass to a kernel.
// Ops return early when there is nothing to write, so no output here is empty.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/views.h"

namespace trine {

// The largest head of a model, and of the fastest attention kernels.
inline constexpr int kMaxHeadDim = 256;
// Attention itself takes the larger heads of latent attention.
inline constexpr int kMaxKeyDim = 576;
inline constexpr int kMaxValueDim = 512;
// A query's ancestors in a tree are the bits of one word.
inline constexpr int kMaxTreeQueries = 64;
// The most keys in a sequence, and the most (query, head) pairs in a call, so that kernels can
// count both in 32 bits.
inline constexpr int64_t kMaxAttentionLength = int64_t{1} << 30;

// The order in which a GPU kernel adds floats. Left free, it follows the size of the batch. The two
// fixed orders depend on nothing but the weights and the token's own sequence, so a token gets the
// same bits in any batch of that order. The CPU has one fixed order, and ignores this.
enum class SumOrder { kFree, kDecode, kPrefill };

struct CacheWriteParams {
  Heads k, v, k_cache, v_cache;
  Indices slots;
  HeadScales k_scale, v_scale;  // They must be 1 unless the cache is fp8.
  int64_t tokens = 0;
  int64_t pages = 0;
  int64_t page_size = 0;
  int64_t kv_heads = 0;
  int64_t dim = 0;
  int64_t value_dim = 0;
};

// Serves paged and unpaged attention alike. An unpaged batch is treated as a cache in which
// sequence s fills page s. A packed (variable-length) batch has a single page, in which the keys of
// sequence s begin at kv_starts[s].
struct AttentionParams {
  int widest_dim() const { return dim > value_dim ? dim : value_dim; }
  // Whether every kernel takes this call's heads, and its scores need no more than a band's mask.
  bool is_plain() const {
    return dim == value_dim && dim <= kMaxHeadDim && tree.data == nullptr &&
           alibi_slopes.data == nullptr;
  }

  Heads q, k, v, out;
  Heads lse;           // May be absent. Its strides follow the same axes as those of out.
  Indices page_table;  // Present if paged, like seq_lens.
  Indices seq_lens;
  Indices kv_starts;  // With neither this nor seq_lens, each sequence has max_keys keys.
  Indices q_starts;   // Absent: each sequence has `queries` queries, at its outer index of q.
  Indices tree;       // May be absent, like the next two.
  Floats sinks;
  HeadScales alibi_slopes;
  HeadScales k_scale, v_scale;  // They must be 1 unless the cache is fp8.
  int seqs = 0;
  int queries = 0;  // With q_starts, the rows of q in all.
  int kv_heads = 0;
  int group = 0;  // Query heads for each KV head.
  int dim = 0;    // Of q and k.
  int value_dim = 0;
  int page_size = 0;
  int max_keys = 0;
  // Under `causal`, a query sees `window` keys that end with its own, and the `ahead` after those.
  int window = kMaxAttentionLength;
  int ahead = 0;  // Below kMaxAttentionLength, so that adding it to a key's index cannot overflow.
  int64_t pages = 0;
  float scale = 1;
  float softcap = 0;  // 0 for none.
  bool causal = false;
  bool paged = false;
  bool batch_invariant = false;
  // Whether even a few queries go to the GPU's prefill kernel, as SumOrder::kPrefill requires.
  bool only_prefill = false;
  // Whether no op that may still be running writes the indices. A kernel may then read them early,
  // under programmatic dependent launch.
  bool settled_indices = false;
};

inline constexpr int kMaxMergedParts = 32;

// Every view is [rows / (tokens * heads), tokens, heads, dim]. dim may be 0.
struct MergeParams {
  TRINE_HOST_DEVICE int64_t offset(const Heads& view, int64_t row) const {
    return view.offset(row / heads / tokens, row / heads % tokens, row % heads);
  }

  Heads outs[kMaxMergedParts], lses[kMaxMergedParts], out, lse;
  int parts = 0;
  int64_t rows = 0;
  int64_t tokens = 0;
  int64_t heads = 0;
  int64_t dim = 0;
};

// Ternary and integer weights are packed: padded with zero codes to these multiples, and stored as
// panels of 16 rows. The order of the bits inside a panel belongs to the back end.
inline constexpr int kPanelRows = 16;
inline constexpr int kPackedRowMultiple = 64;
inline constexpr int kPackedColumnMultiple = 128;
// The columns that share a scale are a multiple of the first for trits. For integers they are a
// power of two from the second up, or else the whole row.
inline constexpr int kScaleGroupMultiple = 64;
inline constexpr int kLeastIntGroup = 16;

// A packed matrix. A weight is code * scale + offset, where the code is a signed integer of `bits`
// bits.
//
// The scales follow the codes, as one entry for each panel and group, with a panel's entries side
// by side. An entry holds the 16 scales of the panel's rows, and then their 16 offsets if there are
// any.
//
// A fused layer may also have a dense matrix, of kDenseBits. Its rows are plain floats of the type
// FusionParams::dtype, with no padding and no scales.
inline constexpr int kDenseBits = 16;

struct WeightPanels {
  TRINE_HOST_DEVICE int64_t panel_bytes() const { return padded_columns * kPanelRows * bits / 8; }
  TRINE_HOST_DEVICE int scale_bytes() const { return half_scales ? 2 : 4; }
  TRINE_HOST_DEVICE int entry_bytes() const {
    return kPanelRows * scale_bytes() * (has_offsets ? 2 : 1);
  }
  TRINE_HOST_DEVICE const std::byte* entry(int64_t panel, int64_t group) const {
    return scales + (panel * groups + group) * entry_bytes();
  }
  // With one group and no offsets, the entries are simply an f32 for each row.
  TRINE_HOST_DEVICE bool has_row_scales() const { return groups == 1 && !has_offsets; }
  TRINE_HOST_DEVICE const float* row_scales() const {
    return reinterpret_cast<const float*>(scales);
  }
  // Products with int8 activations over this many columns add up within 32 bits on every path.
  TRINE_HOST_DEVICE int64_t most_exact_columns() const {
    return int64_t{1} << (bits == 2 ? 18 : 16);
  }

  const uint8_t* data = nullptr;
  const std::byte* scales = nullptr;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t padded_rows = 0;
  int64_t padded_columns = 0;
  int64_t groups = 1;
  int64_t group_columns = 0;  // padded_columns when there is one group.
  int bits = 2;               // 2 for trits, 4 or 8.
  bool has_offsets = false;
  // Entries are f16 if there are several groups, every value is exact in f16, and no weight can
  // overflow it. Otherwise they are f32.
  bool half_scales = false;
  bool exact_in_bf16 = false;  // Whether every scale is.
};

enum class Gate { kSilu, kRelu2 };

// An RMSNorm that is fused into another op. A null weight means that there is no norm.
struct NormParams {
  Floats weight;
  float epsilon = 0;
};

// A linear layer's prologue (gate, then norm) and epilogue (adding to out), for a back end whose
// can_fuse() accepts them. With a gate, each row of x holds the gate values and then the up values.
struct FusionParams {
  NormParams norm;
  bool gated = false;
  Gate gate = Gate::kSilu;
  bool accumulate = false;
  // The model's type of activations. The prologue's result is rounded to it, unless it is
  // quantised.
  DType dtype = DType::kF32;
};

struct PackedLinearParams {
  Rows x, out;
  WeightPanels weight;
  Floats bias;
  bool int8 = false;
  bool fused = false;
  FusionParams fusion;
  SumOrder order = SumOrder::kFree;
};

// BitNet's activation rule: q = round(x * kInt8Peak / max(max |x|, kMinMagnitude)).
inline constexpr float kInt8Peak = 127.0F;
inline constexpr float kMinMagnitude = 1e-5F;

}  // namespace trine
