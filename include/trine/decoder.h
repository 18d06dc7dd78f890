// What a decoder needs around its attention and linear layers: embedding, RMSNorm, RoPE and
// sampling. Every float tensor may have its own dtype, and arithmetic is in f32.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <variant>

#include "trine/context.h"
#include "trine/export.h"
#include "trine/linear.h"
#include "trine/tensor.h"

namespace trine {

// Fills out [count, K] with the rows of a weight [N, K] that the int32 or int64 ids [count] name.
// An id outside the weight is a bad index.
TRINE_API void embedding(const Context& context, const TernaryWeight& weight, const Tensor& ids,
                         const Tensor& out);
TRINE_API void embedding(const Context& context, const IntWeight& weight, const Tensor& ids,
                         const Tensor& out);
TRINE_API void embedding(const Context& context, const Tensor& weight, const Tensor& ids,
                         const Tensor& out);

struct RmsNormOptions {
  float eps = 1e-6F;
  // Give both or neither, in the shape of x. `sum` receives x + residual, and that rounded value is
  // what is normalised.
  std::optional<Tensor> residual{};
  std::optional<Tensor> sum{};
};

// out = x / sqrt(mean(x^2) + eps) * weight, along the last axis of x [..., width]. Each output may
// be the very same view as x or the residual.
TRINE_API void rms_norm(const Context& context, const Tensor& x, const Tensor& weight,
                        const Tensor& out, const RmsNormOptions& options = {});

struct RopeOptions {
  // Pair i is the channels 2i and 2i + 1, as in GPT-J. By default it is i and i + pairs, as in
  // transformers' Llama.
  bool interleaved = false;
};

// Rotates q [tokens, heads, dim] and k [tokens, kv_heads, dim] in place. Pair i of each head turns
// by the f32 product of the token's entry in positions [tokens] and frequencies[i], which are f32
// [pairs], with at most 512. Later channels stay. All but the frequencies may have a batch axis
// first.
TRINE_API void rope(const Context& context, const Tensor& q, const Tensor& k,
                    const Tensor& positions, const Tensor& frequencies,
                    const RopeOptions& options = {});

// These mean what the fields of GenerateOptions do. Each is a number, or a tensor [rows] of floats
// or of integers. A tensor's values are not checked, and count as the nearest valid one.
struct SampleOptions {
  std::variant<float, Tensor> temperature = 0.0F;
  std::variant<int64_t, Tensor> top_k = int64_t{0};
  std::variant<float, Tensor> top_p = 1.0F;
  std::variant<float, Tensor> min_p = 0.0F;
  // Given a number, row i uses seed + i. A draw depends only on its row and its seed, so give new
  // seeds at each step.
  std::variant<int64_t, Tensor> seed = int64_t{0};
};

// Draws int32 tokens [rows] from logits [rows, vocab]. A row gives -1 if it holds NaN or plus
// infinity, or nothing but minus infinity.
TRINE_API void sample(const Context& context, const Tensor& logits, const Tensor& tokens,
                      Scratch scratch, const SampleOptions& options = {});
// No tensor's data is read.
TRINE_API size_t sample_scratch(const Context& context, const Tensor& logits);

}  // namespace trine
