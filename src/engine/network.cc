#include "engine/network.h"

#include <algorithm>
#include <utility>

#include "engine/batch.h"
#include "engine/buffers.h"

namespace trine {
namespace {

std::optional<RmsNorm> view_of(const std::optional<Norm>& norm) {
  if (!norm) return std::nullopt;
  return RmsNorm{norm->weight.view, norm->epsilon};
}

// What goes with a projection that reads the residual stream.
LinearFusion reading(const Projection& projection) { return {.norm = view_of(projection.norm)}; }

// What goes with a projection that adds to the residual stream.
LinearFusion adding(const Projection& projection, std::optional<Gate> gate = {}) {
  return {.gate = gate, .norm = view_of(projection.norm), .accumulate = true};
}

}  // namespace

size_t page_bytes(const ModelSpec& spec, DType cache_dtype) {
  return kPageSize * spec.token_bytes(cache_dtype);
}

Network::Network(const Context& context, const ModelSpec& spec, Weights weights,
                 const DecoderSizes& sizes)
    : context_(context),
      spec_(spec),
      weights_(std::move(weights)),
      sizes_(sizes),
      head_(context, weights_, sizes.dtype, sizes.max_batch, sizes.batch_invariant),
      mixture_(context, spec, weights_, sizes.dtype, sizes.step_tokens) {
  const auto allocate = [&](DType dtype, const Dims& shape) {
    return Array::allocate(context, dtype, shape);
  };
  const int64_t tokens = sizes.step_tokens;
  int64_t widest = 0;
  for (const Layer& layer : weights_.layers) {
    widest = std::max({widest, layer.qkv.weight.rows(), layer.gate_up.weight.rows()});
  }
  cache_ = allocate(sizes.cache_dtype,
                    {std::ssize(spec.layers), 2, sizes.pages, spec.kv_heads, kPageSize, spec.dim});
  angles_ = allocate(DType::kF32, {tokens, spec.dim});
  hidden_ = allocate(DType::kF32, {tokens, spec.hidden});
  projected_ = allocate(sizes.dtype, {tokens, widest});
  attended_ = allocate(sizes.dtype, {tokens, spec.heads, spec.dim});
  scratch_ = allocate(DType::kU8, {static_cast<int64_t>(scratch_bytes())});
}

size_t Network::scratch_bytes() const {
  const auto needed = [&](const Projection& projection, const LinearFusion& fusion) {
    return projection.weight.scratch_bytes(context_, sizes_.step_tokens, fusion);
  };
  size_t bytes = paged_attention_scratch(context_, attended_.view,
                                         {.batch_invariant = sizes_.batch_invariant});
  for (size_t index = 0; index < weights_.layers.size(); ++index) {
    const Layer& layer = weights_.layers[index];
    bytes = std::max({bytes, needed(layer.qkv, reading(layer.qkv)),
                      needed(layer.attention_out, adding(layer.attention_out))});
    if (layer.experts) continue;
    bytes = std::max({bytes, needed(layer.gate_up, reading(layer.gate_up)),
                      needed(layer.down, adding(layer.down, spec_.layers[index].gate))});
  }
  return std::max(bytes, mixture_.scratch_bytes());
}

void Network::attention_block(const Launcher& to, int64_t index, const Inputs& inputs) const {
  const Layer& layer = weights_.layers[index];
  const int64_t tokens = inputs.ids.size(0);
  const Tensor hidden = hidden_.view.slice(0, 0, tokens);
  layer.qkv.weight.multiply(to, hidden, view_of(projected_, {tokens, layer.qkv.weight.rows()}),
                            scratch_.bytes(), reading(layer.qkv));

  const Tensor qkv = view_of(projected_, {tokens, spec_.heads + 2 * spec_.kv_heads, spec_.dim});
  const Tensor cache = cache_.view.select(0, index).permute({0, 1, 3, 2, 4});
  const Tensor k_cache = cache.select(0, 0);
  const Tensor v_cache = cache.select(0, 1);
  rope_and_cache(to, angles_.view.slice(0, 0, tokens), qkv, k_cache, v_cache, inputs.slots,
                 view_of(layer.q_norm), view_of(layer.k_norm), inputs.rows_read_each_other);
  settled_paged_attention(to, qkv.slice(1, 0, spec_.heads), k_cache, v_cache, inputs.page_table,
                          inputs.seq_lens, attended_.view.slice(0, 0, tokens), scratch_.bytes(),
                          {.q_starts = inputs.q_starts, .window = spec_.layers[index].window});

  layer.attention_out.weight.multiply(to, view_of(attended_, {tokens, spec_.heads * spec_.dim}),
                                      hidden, scratch_.bytes(), adding(layer.attention_out));
}

void Network::mlp_block(const Launcher& to, int64_t index, int64_t tokens) const {
  const Layer& layer = weights_.layers[index];
  const Tensor hidden = hidden_.view.slice(0, 0, tokens);
  const LayerSpec& spec = spec_.layers[index];
  if (spec.experts && layer.experts) {
    return mixture_.add(to, *spec.experts, spec.gate, *layer.experts, hidden, scratch_.bytes());
  }
  const Tensor gate_up = view_of(projected_, {tokens, layer.gate_up.weight.rows()});
  layer.gate_up.weight.multiply(to, hidden, gate_up, scratch_.bytes(), reading(layer.gate_up));
  layer.down.weight.multiply(to, gate_up, hidden, scratch_.bytes(), adding(layer.down, spec.gate));
}

void Network::forward(const Launcher& to, const Inputs& inputs) const {
  const int64_t tokens = inputs.ids.size(0);
  const Tensor hidden = hidden_.view.slice(0, 0, tokens);
  weights_.embedding.lookup(to, inputs.ids, hidden);
  rope_angles(to, inputs.positions, weights_.rope_frequencies.view,
              angles_.view.slice(0, 0, tokens), spec_.rope_magnitude);
  for (int64_t index = 0; index < std::ssize(weights_.layers); ++index) {
    attention_block(to, index, inputs);
    mlp_block(to, index, tokens);
  }
  if (inputs.samples.empty()) return;
  head_.logits_to_draw(to, hidden, inputs.draw_rows, inputs.samples, inputs.screened);
}

}  // namespace trine
