// Scaled dot-product attention, over a paged KV cache or over plain tensors.
//
// - A cache has the logical shape [pages, page_size, kv_heads, dim]. To use another memory layout,
//   such as head-major, pass a view of that shape with other strides.
// - Float tensors are f32, f16 or bf16. A cache may also be fp8, and its dtype may differ from that
//   of q. Index tensors are int32 or int64.
// - With grouped-query attention (GQA), query head h reads KV head h / (heads / kv_heads).
// - The head size, dim, is at most 576. That of V, value_dim, may differ, and is at most 512. It is
//   also that of the result.
// - A query that attends to no key gives an output of 0.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <variant>

#include "trine/context.h"
#include "trine/export.h"
#include "trine/tensor.h"

namespace trine {

// The quantisation scale of an fp8 cache, which stores x / scale, saturated at -448 and 448. It is
// a positive number, or an f32 tensor of shape [] or [kv_heads]. For a cache of any other dtype it
// must be 1. A tensor with other values is reported as a bad index is.
using CacheScale = std::variant<float, Tensor>;

struct CacheWriteOptions {
  CacheScale k_scale = 1.0F;
  CacheScale v_scale = 1.0F;
  // Lets k and v have more rows than `slots`, as in a batch that is padded for a CUDA graph. The
  // extra rows are not read.
  bool padded = false;
};

// FlashAttention's window_size: a query attends to its own key, to `back` keys before it and to
// `ahead` keys after it. -1 means no limit. As in a causal mask, the last query's own key is the
// last key.
struct WindowSize {
  int64_t back = -1;
  int64_t ahead = -1;
};

struct AttentionOptions {
  // Applies a causal mask. As in FlashAttention, the mask is aligned to the bottom right, so the
  // last query attends to every key.
  bool causal = false;
  // The softmax scale, which multiplies each q.k. The default is 1 / sqrt(dim).
  std::optional<float> scale{};
  // A sliding window: each query attends to this many keys, its own included. It requires `causal`.
  std::optional<int64_t> window{};
  // Logit soft-capping: each scaled score s becomes softcap * tanh(s / softcap).
  std::optional<float> softcap{};
  // Attention sinks, of shape [heads]. Each is an extra logit in its head's softmax, with no value
  // vector.
  std::optional<Tensor> sinks{};
  // Makes a sequence's result bitwise independent of the rest of the batch. On the CPU it always
  // is.
  bool batch_invariant = false;
  // An optional output that receives the log-sum-exp (LSE) of each query's scores. It is f32, and
  // has the shape of q without its last axis.
  std::optional<Tensor> lse{};
  // Set both for a packed (variable-length) batch; they are FlashAttention's cu_seqlens. Each has
  // shape [seqs + 1] and starts at 0. q_starts holds offsets into the rows of q, and kv_starts into
  // those of k and v. Rows of q past the last offset are padding, and give 0.
  std::optional<Tensor> q_starts{};
  std::optional<Tensor> kv_starts{};
  // A window that may look ahead, in place of `window`. With `causal`, it does not.
  std::optional<WindowSize> window_size{};
  // ALiBi: f32 of shape [heads]. After any softcap, a score loses its head's slope times the
  // distance from its key to the query's own.
  std::optional<Tensor> alibi_slopes{};
};

// A field that is also in AttentionOptions has the same meaning here.
struct PagedAttentionOptions {
  // Offsets into the rows of q, of shape [seqs + 1], which let prefill and decode share a call.
  // Without them each sequence has one query, as in decode.
  std::optional<Tensor> q_starts{};
  bool causal = true;
  std::optional<float> scale{};
  std::optional<int64_t> window{};
  std::optional<float> softcap{};
  std::optional<Tensor> sinks{};
  bool batch_invariant = false;
  std::optional<Tensor> lse{};
  CacheScale k_scale = 1.0F;
  CacheScale v_scale = 1.0F;
  std::optional<WindowSize> window_size{};
  std::optional<Tensor> alibi_slopes{};
  // A tree mask, of shape [tokens]: each query's parent, counted among its own sequence's queries,
  // or -1 for a root. A parent comes before its children. A query attends to its sequence's older
  // keys, to its ancestors and to itself. A sequence then has at most 64 queries. It requires
  // `causal`, and excludes windows and alibi_slopes.
  std::optional<Tensor> tree{};
};

// The gradients of a loss with respect to attention's tensors. Each has the shape of the tensor of
// its name, and any float dtype.
struct AttentionGradients {
  Tensor out;  // The input of the backward pass.
  Tensor q;    // These three are its outputs.
  Tensor k;
  Tensor v;
  std::optional<Tensor> lse{};    // An f32 input, for a loss that also depends on the LSE.
  std::optional<Tensor> sinks{};  // An optional output.
};

// Writes new keys and values into a paged cache. k and v are [tokens, kv_heads, dim], and token t
// goes to slots[t] = page * page_size + offset. A token with a negative slot is skipped. The other
// slots must be distinct, which is not checked.
TRINE_API void cache_write(const Context& context, const Tensor& k, const Tensor& v,
                           const Tensor& k_cache, const Tensor& v_cache, const Tensor& slots,
                           const CacheWriteOptions& options = {});

// Attention over a paged cache. q and out are [tokens, heads, dim], page_table is [seqs, max_pages]
// and seq_lens is [seqs]. The lengths include the new tokens, so write those to the cache first.
// Page table entries past a sequence's length, or wholly before its sliding window, are never read.
TRINE_API void paged_attention(const Context& context, const Tensor& q, const Tensor& k_cache,
                               const Tensor& v_cache, const Tensor& page_table,
                               const Tensor& seq_lens, const Tensor& out, Scratch scratch,
                               const PagedAttentionOptions& options = {});

// Attention over keys and values that are not paged. q and out are [batch, queries, heads, dim],
// and k and v are [batch, keys, kv_heads, dim]. A packed batch has no batch axis, and sets q_starts
// and kv_starts instead.
TRINE_API void attention(const Context& context, const Tensor& q, const Tensor& k, const Tensor& v,
                         const Tensor& out, Scratch scratch, const AttentionOptions& options = {});

// These return the bytes of scratch that the two attention ops need. The size holds for any batch
// size and sequence length. No tensor's data is read. Give v too if its heads are larger than q's.
TRINE_API size_t attention_scratch(const Context& context, const Tensor& q,
                                   const AttentionOptions& options = {});
TRINE_API size_t paged_attention_scratch(const Context& context, const Tensor& q,
                                         const PagedAttentionOptions& options = {});
TRINE_API size_t attention_scratch(const Context& context, const Tensor& q, const Tensor& v,
                                   const AttentionOptions& options);
TRINE_API size_t paged_attention_scratch(const Context& context, const Tensor& q,
                                         const Tensor& v_cache,
                                         const PagedAttentionOptions& options);

// The backward pass of attention. Give it the tensors and options of the forward call, which must
// have had options.lse. Here out and options.lse are only read. Padding rows get gradients of 0.
TRINE_API void attention_backward(const Context& context, const Tensor& q, const Tensor& k,
                                  const Tensor& v, const Tensor& out,
                                  const AttentionGradients& gradients, Scratch scratch,
                                  const AttentionOptions& options);

// The bytes of scratch that attention_backward needs for this q, or for any with fewer rows. They
// are linear in its size. The data of q is not read.
TRINE_API size_t attention_backward_scratch(const Context& context, const Tensor& q);

// Merges up to 32 attention results over disjoint sets of keys into the result over all the keys,
// by weighting each with its log-sum-exp. outs and out are [..., dim] with at most four axes. lses
// and lse are f32, and have that shape without its last axis. A part whose LSE is -inf or +inf is
// empty, and its output is ignored.
TRINE_API void merge_attention(const Context& context, std::span<const Tensor> outs,
                               std::span<const Tensor> lses, const Tensor& out, const Tensor& lse);

}  // namespace trine
