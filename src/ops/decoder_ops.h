// The private ops that a decoder needs besides attention and the ternary linear layer.
// Float arguments may each have their own type, and any strides, unless an op says otherwise.
#pragma once

#include <cstddef>
#include <optional>

#include "core/decoder_params.h"
#include "trine/attention.h"
#include "trine/context.h"
#include "trine/tensor.h"
#include "trine/ternary.h"

namespace trine {

struct RmsNorm {
  Tensor weight;
  float epsilon = 0;
};

// What comes before and after a linear layer, in this order.
struct LinearFusion {
  std::optional<Gate> gate{};  // x is [M, 2K]: the gates and then the up values.
  std::optional<RmsNorm> norm{};
  bool accumulate = false;  // Adds to out.
};

// ternary_linear on x [M, K] with all of `fusion`, in the same launches and scratch, and with no
// rounding in between. Does nothing and returns false where the device has no such kernel.
bool try_fused_linear(const Context& context, const Tensor& x, const TernaryWeight& weight,
                      const Tensor& out, Scratch scratch, const TernaryLinearOptions& options,
                      const LinearFusion& fusion);

// out [count, width] = the rows of table that ids [count] name.
void embedding(const Context& context, const Tensor& table, const Tensor& ids, const Tensor& out);
void embedding(const Context& context, const TernaryWeight& table, const Tensor& ids,
               const Tensor& out);

// out = x / sqrt(mean(x^2) + epsilon) * weight, along each row of [count, width].
void rms_norm(const Context& context, const Tensor& x, const Tensor& weight, float epsilon,
              const Tensor& out);

// sum [count, width] += addend, which has that shape or is one row [width].
void accumulate(const Context& context, const Tensor& addend, const Tensor& sum);

// out = activation(gate) * up, all [count, width].
void gated_activation(const Context& context, Gate kind, const Tensor& gate, const Tensor& up,
                      const Tensor& out);

// out [tokens, dim], in f32: the cosines and then the sines of positions * frequencies [dim / 2],
// times `magnitude`.
void rope_angles(const Context& context, const Tensor& positions, const Tensor& frequencies,
                 const Tensor& out, float magnitude = 1);

// qkv is [tokens, heads + 2 * kv_heads, dim]. Each head of q and k is normalised, if there is a
// norm, and rotated, pairing channel i with i + dim / 2. q stays in place, k and v go into a float
// cache as by cache_write, and what is left of k in qkv is unspecified.
void rope_and_cache(const Context& context, const Tensor& angles, const Tensor& qkv,
                    const Tensor& k_cache, const Tensor& v_cache, const Tensor& slots,
                    const std::optional<RmsNorm>& q_norm = {},
                    const std::optional<RmsNorm>& k_norm = {});

// paged_attention for indices that were uploaded, and not written by an op. It may read them while
// the ops before it are still running.
void settled_paged_attention(const Context& context, const Tensor& q, const Tensor& k_cache,
                             const Tensor& v_cache, const Tensor& page_table,
                             const Tensor& seq_lens, const Tensor& out, Scratch scratch,
                             const PagedAttentionOptions& options);

// out [M, N] = x [M, K] @ weight [N, K].T. The rows of the weight must be contiguous. On the GPU
// so must the others be; x has the weight's type, and out that or f32.
void dense_linear(const Context& context, const Tensor& x, const Tensor& weight, const Tensor& out,
                  Scratch scratch);
size_t dense_linear_scratch(const Context& context, const Tensor& x);

// Draws int32 tokens [count] from logits [count, vocab]. A row of the f32 settings
// [count, kSampleSettings] holds the temperature (0 picks the first largest logit), top_k (0 keeps
// all), top_p, and a uniform number in [0, 1) that decides the draw. Ties at a cut are all kept.
void sample(const Context& context, const Tensor& logits, const Tensor& settings,
            const Tensor& tokens, Scratch scratch);
size_t sample_scratch(const Tensor& logits);

}  // namespace trine
