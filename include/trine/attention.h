#pragma once

#include <cstddef>
#include <optional>

#include "trine/context.h"
#include "trine/tensor.h"

// A cache has the logical shape [pages, page_size, kv_heads, dim]; its layout is only its strides.
// Floats are f32, f16 or bf16, and the cache's type may differ from that of q. Indices are int32 or
// int64. Query head h reads KV head h / (heads / kv_heads). dim is at most 256.

namespace trine {

struct AttentionOptions {
  // Aligned bottom-right: the last query sees every key.
  bool causal = false;
  // Multiplies q.k; 1 / sqrt(dim) by default.
  std::optional<float> scale{};
};

struct PagedAttentionOptions {
  // [seqs + 1] offsets into the rows of q, starting at 0. Without it each sequence has one query.
  // Rows past the last offset give 0.
  std::optional<Tensor> q_starts{};
  bool causal = true;
  std::optional<float> scale{};
};

// Stores row t of k and v [tokens, kv_heads, dim] at slots[t] = page * page_size + offset.
// A negative slot is skipped. Other slots must be distinct.
void cache_write(const Context& context, const Tensor& k, const Tensor& v, const Tensor& k_cache,
                 const Tensor& v_cache, const Tensor& slots);

// q and out are [tokens, heads, dim], page_table is [seqs, max_pages], and seq_lens [seqs] counts
// the new tokens too. Table entries past a sequence's length are never read.
void paged_attention(const Context& context, const Tensor& q, const Tensor& k_cache,
                     const Tensor& v_cache, const Tensor& page_table, const Tensor& seq_lens,
                     const Tensor& out, Scratch scratch, const PagedAttentionOptions& options = {});

// q and out are [batch, queries, heads, dim]; k and v are [batch, keys, kv_heads, dim].
void attention(const Context& context, const Tensor& q, const Tensor& k, const Tensor& v,
               const Tensor& out, Scratch scratch, const AttentionOptions& options = {});

// Scratch bytes for either attention, at any batch size and length. The data of q is not read.
size_t attention_scratch(const Context& context, const Tensor& q);

}  // namespace trine
