#include "engine/network.h"

#include <algorithm>
#include <utility>

#include "engine/batch.h"
#include "trine/attention.h"

namespace trine {
namespace {

// The start of a buffer, as a dense tensor.
Tensor view_of(const Array& buffer, DType dtype, const Dims& shape) {
  return {buffer.view.data(), dtype, shape, buffer.view.device()};
}

Tensor view_of(const Array& buffer, const Dims& shape) {
  return view_of(buffer, buffer.view.dtype(), shape);
}

std::optional<RmsNorm> view_of(const std::optional<Norm>& norm) {
  if (!norm) return std::nullopt;
  return RmsNorm{norm->weight.view, norm->epsilon};
}

TernaryLinearOptions options_of(const Linear& linear) {
  return {linear.bias ? std::optional(linear.bias->view) : std::nullopt, linear.activations};
}

}  // namespace

size_t page_bytes(const Config& config, DType cache_dtype) {
  return config.layers * 2 * config.kv_heads * kPageSize * config.dim * size_of(cache_dtype);
}

Network::Network(const Context& context, const Config& config, Weights weights,
                 const DecoderSizes& sizes)
    : context_(context), config_(config), weights_(std::move(weights)), sizes_(sizes) {
  const auto allocate = [&](DType dtype, const Dims& shape) {
    return Array::allocate(context, dtype, shape);
  };
  const int64_t tokens = sizes.step_tokens;
  const int64_t input = std::max({config.hidden, config.intermediate, config.heads * config.dim});
  const int64_t output = std::max(
      {config.hidden, 2 * config.intermediate, (config.heads + 2 * config.kv_heads) * config.dim});
  cache_ = allocate(sizes.cache_dtype,
                    {config.layers, 2, sizes.pages, config.kv_heads, kPageSize, config.dim});
  angles_ = allocate(DType::kF32, {tokens, config.dim});
  hidden_ = allocate(DType::kF32, {tokens, config.hidden});
  normed_ = allocate(sizes.dtype, {tokens, input});
  renormed_ = allocate(sizes.dtype, {tokens, input});
  projected_ = allocate(sizes.dtype, {tokens, output});
  mixed_ = allocate(DType::kF32, {tokens, input});
  logits_ = allocate(DType::kF32, {kMaxSequences, config.vocab});
  scratch_ = allocate(DType::kU8, {static_cast<int64_t>(scratch_bytes())});
}

size_t Network::scratch_bytes() const {
  size_t bytes =
      std::max({sample_scratch(logits_.view), dense_linear_scratch(context_, normed_.view),
                paged_attention_scratch(context_, view_of(normed_, {1, 1, config_.dim}))});
  const auto cover = [&](const Projection& projection) {
    for (const Linear& linear : projection) {
      if (const auto* weight = std::get_if<TernaryWeight>(&linear.weight)) {
        const Tensor x = view_of(mixed_, {sizes_.step_tokens, weight->shape()[1]});
        bytes = std::max(bytes, ternary_linear_scratch(context_, x, *weight, options_of(linear)));
      }
    }
  };
  for (const Layer& layer : weights_.layers) {
    for (const Projection* projection :
         {&layer.qkv, &layer.attention_out, &layer.gate_up, &layer.down}) {
      cover(*projection);
    }
  }
  cover(weights_.head);
  return bytes;
}

Tensor Network::normalise(const Launcher& to, const RmsNorm& norm, const Tensor& x,
                          const Array& buffer) {
  const Tensor out = view_of(buffer, x.shape());
  rms_norm(to, x, norm.weight, norm.epsilon, out);
  return out;
}

void Network::multiply(const Launcher& to, const Linear& linear, const Tensor& x,
                       const Tensor& out) {
  const auto norm = view_of(linear.norm);
  const auto* ternary = std::get_if<TernaryWeight>(&linear.weight);
  const Tensor input = norm ? normalise(to, *norm, x, renormed_) : x;
  if (ternary != nullptr) {
    return plain_ternary_linear(to, input, *ternary, out, scratch_.bytes(), options_of(linear));
  }
  dense_linear(to, input, {std::get<Array>(linear.weight).view}, out, scratch_.bytes());
  if (linear.bias) accumulate(to, linear.bias->view, out);
}

// In one op where the device can, else step by step.
void Network::project(const Launcher& to, const Projection& projection, Tensor x, const Tensor& out,
                      const LinearFusion& fusion) {
  const Linear& first = projection.front();
  const auto* ternary = std::get_if<TernaryWeight>(&first.weight);
  if (ternary != nullptr && projection.size() == 1 && !first.norm &&
      try_fused_linear(to, x, *ternary, out, scratch_.bytes(), options_of(first), fusion)) {
    return;
  }
  if (fusion.gate) {
    // A squared gate can overflow f16, so it stays f32 until a norm or a quantiser has scaled it.
    const bool scaled_next =
        fusion.norm || (ternary != nullptr && first.activations == Activations::kInt8);
    const int64_t width = x.size(1) / 2;
    const Tensor gated =
        view_of(mixed_, scaled_next ? DType::kF32 : sizes_.dtype, {x.size(0), width});
    gated_activation(to, *fusion.gate, x.slice(1, 0, width), x.slice(1, width, 2 * width), gated);
    x = gated;
  }
  if (fusion.norm) x = normalise(to, *fusion.norm, x, normed_);
  const Tensor result = fusion.accumulate ? view_of(projected_, out.shape()) : out;
  int64_t column = 0;
  for (const Linear& linear : projection) {
    multiply(to, linear, x, result.slice(1, column, column + linear.rows));
    column += linear.rows;
  }
  if (fusion.accumulate) accumulate(to, result, out);
}

void Network::attention_block(const Launcher& to, int64_t index, const Inputs& inputs,
                              const Tensor& hidden, const Tensor& angles) {
  const Layer& layer = weights_.layers[index];
  const int64_t tokens = hidden.size(0);
  const int64_t heads = config_.heads;
  const int64_t all_heads = heads + 2 * config_.kv_heads;
  project(to, layer.qkv, hidden, view_of(projected_, {tokens, all_heads * config_.dim}),
          {.norm = view_of(layer.attention_norm)});

  const Tensor qkv = view_of(projected_, {tokens, all_heads, config_.dim});
  const Tensor cache = cache_.view.select(0, index).permute({0, 1, 3, 2, 4});
  const Tensor k_cache = cache.select(0, 0);
  const Tensor v_cache = cache.select(0, 1);
  rope_and_cache(to, angles, qkv, k_cache, v_cache, inputs.slots, view_of(layer.q_norm),
                 view_of(layer.k_norm));
  settled_paged_attention(to, qkv.slice(1, 0, heads), k_cache, v_cache, inputs.page_table,
                          inputs.seq_lens,
                          view_of(mixed_, sizes_.dtype, {tokens, heads, config_.dim}),
                          scratch_.bytes(), {.q_starts = inputs.q_starts});
  project(to, layer.attention_out, view_of(mixed_, sizes_.dtype, {tokens, heads * config_.dim}),
          hidden, {.norm = view_of(layer.attention_sub_norm), .accumulate = true});
}

void Network::mlp_block(const Launcher& to, const Layer& layer, const Tensor& hidden) {
  const Tensor gate_up = view_of(projected_, {hidden.size(0), 2 * config_.intermediate});
  project(to, layer.gate_up, hidden, gate_up, {.norm = view_of(layer.mlp_norm)});
  project(to, layer.down, gate_up, hidden,
          {.gate = config_.gate, .norm = view_of(layer.mlp_sub_norm), .accumulate = true});
}

Tensor Network::head(const Launcher& to, const Tensor& hidden) {
  const Tensor out = logits_.view.slice(0, 0, hidden.size(0));
  project(to, weights_.head, hidden, out, {.norm = view_of(weights_.final_norm)});
  return out;
}

void Network::forward(const Launcher& to, const Inputs& inputs) {
  const int64_t tokens = inputs.ids.size(0);
  const Tensor hidden = hidden_.view.slice(0, 0, tokens);
  const Tensor angles = angles_.view.slice(0, 0, tokens);
  if (const auto* table = std::get_if<TernaryWeight>(&weights_.embedding)) {
    embedding(to, *table, inputs.ids, hidden);
  } else {
    embedding(to, std::get<Array>(weights_.embedding).view, inputs.ids, hidden);
  }
  rope_angles(to, inputs.positions, weights_.rope_frequencies.view, angles, config_.rope_magnitude);
  for (int64_t index = 0; index < config_.layers; ++index) {
    attention_block(to, index, inputs, hidden, angles);
    mlp_block(to, weights_.layers[index], hidden);
  }

  const int64_t draws = inputs.drawn.size(0);
  if (draws == 0) return;
  Tensor picked = hidden;
  if (draws < tokens) {
    picked = view_of(mixed_, {draws, config_.hidden});
    embedding(to, hidden, inputs.draw_rows, picked);
  }
  sample(to, head(to, picked), inputs.samples, inputs.drawn, scratch_.bytes());
}

}  // namespace trine
