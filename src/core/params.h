// What each op hands to a back end: checked arguments as plain structs, safe to pass to a kernel.
// Ops return early when there is nothing to write, so no output here is empty.
#pragma once

#include <cstdint>

#include "core/views.h"

namespace trine {

inline constexpr int kMaxHeadDim = 256;
// The most keys in a sequence, and the most (query, head) pairs in a call, so that kernels can
// count both in 32 bits.
inline constexpr int64_t kMaxAttentionLength = int64_t{1} << 30;

struct CacheWriteParams {
  Heads k, v, k_cache, v_cache;
  Indices slots;
  HeadScales k_scale, v_scale;  // 1 unless the cache is fp8.
  int64_t tokens = 0;
  int64_t pages = 0;
  int64_t page_size = 0;
  int64_t kv_heads = 0;
  int64_t dim = 0;
};

// Serves paged and unpaged attention alike. An unpaged batch is treated as a cache in which
// sequence s fills page s. A packed (variable-length) batch has a single page, in which the keys of
// sequence s begin at kv_starts[s].
struct AttentionParams {
  Heads q, k, v, out;
  Heads lse;           // May be absent. Its strides follow the same axes as those of out.
  Indices page_table;  // Present if paged, like seq_lens.
  Indices seq_lens;
  Indices kv_starts;  // With neither this nor seq_lens, each sequence has max_keys keys.
  Indices q_starts;   // Absent: each sequence has `queries` queries, at its outer index of q.
  Floats sinks;
  HeadScales k_scale, v_scale;  // 1 unless the cache is fp8.
  int seqs = 0;
  int queries = 0;  // With q_starts, the rows of q in all.
  int kv_heads = 0;
  int group = 0;  // Query heads for each KV head.
  int dim = 0;
  int page_size = 0;
  int max_keys = 0;
  int window = kMaxAttentionLength;
  int64_t pages = 0;
  float scale = 1;
  float softcap = 0;  // 0 for none.
  bool causal = false;
  bool paged = false;
  bool batch_invariant = false;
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

// Ternary weights are padded with zeros to these multiples, and stored as panels of 16 rows. The
// order of the bits inside a panel belongs to the back end.
inline constexpr int kPanelRows = 16;
inline constexpr int kTritRowMultiple = 64;
inline constexpr int kTritColumnMultiple = 128;
inline constexpr int kScaleGroupMultiple = 64;
// Int8 sums over this many columns fit in 32 bits on every path. Longer rows are summed in parts.
inline constexpr int64_t kMaxExactColumns = int64_t{1} << 18;

struct TritPanels {
  TRINE_HOST_DEVICE int64_t panel_bytes() const { return padded_columns * kPanelRows / 4; }

  const uint8_t* data = nullptr;
  const float* scales = nullptr;  // [groups, padded_rows]
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t padded_rows = 0;
  int64_t padded_columns = 0;
  int64_t groups = 1;
  int64_t group_columns = 0;  // padded_columns when there is one group.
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
};

struct TernaryLinearParams {
  Rows x, out;
  TritPanels weight;
  Floats bias;
  bool int8 = false;
  FusionParams fusion;
};

// BitNet's activation rule: q = round(x * kInt8Peak / max(max |x|, kMinMagnitude)).
inline constexpr float kInt8Peak = 127.0F;
inline constexpr float kMinMagnitude = 1e-5F;

}  // namespace trine
