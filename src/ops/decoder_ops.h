// The ops of a decoder, as the engine calls them. Each takes a Launcher, so it can run at once or
// join a StepPlan. Float arguments may each have their own type and any strides, unless an op says
// otherwise.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include "core/check.h"
#include "runtime/step_plan.h"
#include "trine/attention.h"
#include "trine/decoder.h"

namespace trine {

inline constexpr const char* kRowAxes = "[count, width]";

struct RmsNorm {
  Tensor weight;
  float epsilon = 0;
};

// Checks and declares the weight of a norm that is fused into another op.
NormParams checked_norm(OpCheck& check, const char* name, const std::optional<RmsNorm>& norm,
                        int64_t width);

// A linear layer's prologue and epilogue, in the order that they apply.
struct LinearFusion {
  std::optional<Gate> gate{};  // With a gate, x is [M, 2K]: the gate values and then the up values.
  std::optional<RmsNorm> norm{};
  bool accumulate = false;  // Adds the product to out, as a residual connection does.
  // The type in which float activations are multiplied. By default it is that of x.
  std::optional<DType> dtype{};
};

// The public linear and ternary_linear, for a Launcher. `op` is the name that errors give.
void packed_linear(const char* op, const Launcher& to, const Tensor& x,
                   const detail::PackedWeight& weight, const Tensor& out, Scratch scratch,
                   const LinearOptions& options);
size_t packed_linear_scratch(const char* op, const Context& context, const Tensor& x,
                             const detail::PackedWeight& weight, const LinearOptions& options);

// packed_linear with all of `fusion`, in the same launches and scratch, and with no rounding in
// between. Where the device has no such kernel, it does nothing and returns false.
bool try_fused_linear(const Launcher& to, const Tensor& x, const detail::PackedWeight& weight,
                      const Tensor& out, Scratch scratch, const LinearOptions& options,
                      const LinearFusion& fusion);
// The same for a contiguous dense weight [N, K], in whose type the activations are multiplied.
bool try_fused_linear(const Launcher& to, const Tensor& x, const Tensor& weight, const Tensor& out,
                      const std::optional<Tensor>& bias, const LinearFusion& fusion);

// out [M, N] = x [M, K] @ W.T, where W [N, K] is the rows of all the weights in order. A weight's
// rows must be contiguous. On the GPU those of x and out must be too, x must have the weights'
// type, and out that type or f32.
void dense_linear(const Launcher& to, const Tensor& x, const std::vector<Tensor>& weights,
                  const Tensor& out, Scratch scratch);
size_t dense_linear_scratch(const Context& context, const Tensor& x);

// out [count, width] = the rows of the table that ids [count] name.
void embedding(const Launcher& to, const Tensor& table, const Tensor& ids, const Tensor& out);
void embedding(const Launcher& to, const detail::PackedWeight& table, const Tensor& ids,
               const Tensor& out);

// The public rms_norm.
void rms_norm(const Launcher& to, const Tensor& x, const Tensor& weight, const Tensor& out,
              const RmsNormOptions& options);

// sum [count, width] += addend, which has the same shape or is one row [width].
void accumulate(const Launcher& to, const Tensor& addend, const Tensor& sum);

// out [count, width] = x * scales [width].
void scale_columns(const Launcher& to, const Tensor& x, const Tensor& scales, const Tensor& out);

// out = activation(gate) * up, where all three are [count, width].
void gated_activation(const Launcher& to, Gate kind, const Tensor& gate, const Tensor& up,
                      const Tensor& out);

// Fills the f32 table that rope_and_cache reads. A row of out [tokens, dim] holds the cosines and
// then the sines of the token's position times frequencies [dim / 2], all times `magnitude`.
void rope_angles(const Launcher& to, const Tensor& positions, const Tensor& frequencies,
                 const Tensor& out, float magnitude = 1);

// Applies RoPE and writes the KV cache. qkv is [tokens, heads + 2 * kv_heads, dim]. Each head of q
// and k is normalised, if there is a norm, and then rotated, pairing channel i with i + dim / 2.
// q stays in place, and k and v go into a float cache as by cache_write. Afterwards the k in qkv is
// unspecified. The last argument is as in RopeParams.
void rope_and_cache(const Launcher& to, const Tensor& angles, const Tensor& qkv,
                    const Tensor& k_cache, const Tensor& v_cache, const Tensor& slots,
                    const std::optional<RmsNorm>& q_norm = {},
                    const std::optional<RmsNorm>& k_norm = {}, bool rows_read_each_other = false);

// paged_attention for indices that the host uploaded. Since no op writes them, the kernel may read
// them while the ops before it are still running (programmatic dependent launch).
void settled_paged_attention(const Launcher& to, const Tensor& q, const Tensor& k_cache,
                             const Tensor& v_cache, const Tensor& page_table,
                             const Tensor& seq_lens, const Tensor& out, Scratch scratch,
                             const PagedAttentionOptions& options);

// Draws int32 tokens [count] from logits [count, vocab]. `rows` lies on the device, and says how to
// draw each. Of equal logits, greedy decoding, top-k and top-p all prefer the lowest token. A row
// that has nothing to draw gives -1, or with the dense int32 `failures` [count], some token and a
// DrawFailure there.
void sample(const Launcher& to, const Tensor& logits, std::span<const SampleRow> rows,
            const Tensor& tokens, Scratch scratch, const std::optional<Tensor>& failures = {});
size_t sample_scratch(const Tensor& logits);

}  // namespace trine
