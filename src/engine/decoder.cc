#include "engine/decoder.h"

#include <algorithm>
#include <utility>

#include "ops/decoder_ops.h"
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

}  // namespace

size_t page_bytes(const Config& config, DType cache_dtype) {
  return config.layers * 2 * config.kv_heads * kPageSize * config.dim * size_of(cache_dtype);
}

Decoder::Decoder(const Context& context, const Config& config, Weights weights,
                 const DecoderSizes& sizes)
    : context_(context), config_(config), weights_(std::move(weights)), sizes_(sizes) {
  const auto allocate = [&](DType dtype, const Dims& shape) {
    return Array::allocate(context, dtype, shape);
  };
  const int64_t tokens = sizes.step_tokens;
  const int64_t input = std::max({config.hidden, config.intermediate, config.heads * config.dim});
  const int64_t output = std::max(
      {config.hidden, 2 * config.intermediate, (config.heads + 2 * config.kv_heads) * config.dim});
  const int64_t max_pages = ceil_div(sizes.max_context, kPageSize);
  cache_ = allocate(sizes.cache_dtype,
                    {config.layers, 2, sizes.pages, config.kv_heads, kPageSize, config.dim});
  indices_ = allocate(DType::kI32, {3 * tokens + kMaxSequences * (max_pages + 2) + 1});
  settings_ = allocate(DType::kF32, {kMaxSequences, kSampleSettings});
  drawn_ = allocate(DType::kI32, {kMaxSequences});
  angles_ = allocate(DType::kF32, {tokens, config.dim});
  hidden_ = allocate(DType::kF32, {tokens, config.hidden});
  normed_ = allocate(sizes.dtype, {tokens, input});
  renormed_ = allocate(sizes.dtype, {tokens, input});
  projected_ = allocate(sizes.dtype, {tokens, output});
  mixed_ = allocate(DType::kF32, {std::max(tokens, kMaxSequences), input});
  logits_ = allocate(DType::kF32, {kMaxSequences, config.vocab});
  scratch_ = allocate(DType::kU8, {static_cast<int64_t>(scratch_bytes())});
}

size_t Decoder::scratch_bytes() const {
  size_t bytes =
      std::max({sample_scratch(logits_.view), dense_linear_scratch(context_, normed_.view),
                paged_attention_scratch(context_, view_of(normed_, {1, 1, config_.dim}))});
  const auto cover = [&](const Projection& projection) {
    for (const Linear& linear : projection) {
      if (const auto* weight = std::get_if<TernaryWeight>(&linear.weight)) {
        const Tensor x = view_of(normed_, {sizes_.step_tokens, weight->shape()[1]});
        bytes = std::max(bytes, ternary_linear_scratch(context_, x, *weight,
                                                       {.activations = Activations::kInt8}));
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

Decoder::Inputs Decoder::upload_inputs(std::span<const Chunk> chunks) {
  const int64_t seqs = std::ssize(chunks);
  int64_t tokens = 0;
  int64_t max_pages = 0;
  for (const Chunk& chunk : chunks) {
    tokens += std::ssize(chunk.tokens);
    max_pages = std::max(max_pages, ceil_div(chunk.position + std::ssize(chunk.tokens), kPageSize));
  }

  // One copy carries them all.
  std::vector<int32_t> words(3 * tokens + seqs * (max_pages + 2) + 1);
  int64_t used = 0;
  const auto carve = [&](const Dims& shape) {
    const Tensor tensor(static_cast<int32_t*>(indices_.view.data()) + used, DType::kI32, shape,
                        context_.device());
    return std::pair(tensor, words.data() + std::exchange(used, used + tensor.elements()));
  };
  auto [token_tensor, token] = carve({tokens});
  auto [position_tensor, position] = carve({tokens});
  auto [slot_tensor, slot] = carve({tokens});
  auto [length_tensor, length] = carve({seqs});
  auto [start_tensor, start] = carve({seqs + 1});
  auto [table_tensor, table] = carve({seqs, max_pages});
  for (const Chunk& chunk : chunks) {
    auto at = static_cast<int32_t>(chunk.position);
    for (const int32_t id : chunk.tokens) {
      *token++ = id;
      *slot++ = static_cast<int32_t>(chunk.pages[at / kPageSize] * kPageSize + at % kPageSize);
      *position++ = at++;
    }
    *length++ = at;
    start[1] = start[0] + static_cast<int32_t>(chunk.tokens.size());
    ++start;
    std::copy_n(chunk.pages.begin(), ceil_div(at, kPageSize), table);
    table += max_pages;
  }
  upload(context_, words.data(), view_of(indices_, {used}));
  return {token_tensor, position_tensor,
          slot_tensor,  length_tensor,
          table_tensor, tokens == seqs ? std::nullopt : std::optional(start_tensor)};
}

Tensor Decoder::normalise(const Norm& norm, const Tensor& x, const Array& buffer) {
  const Tensor out = view_of(buffer, x.shape());
  rms_norm(context_, x, norm.weight.view, norm.epsilon, out);
  return out;
}

void Decoder::project(const Projection& projection, const Tensor& x, const Tensor& out) {
  int64_t column = 0;
  for (const Linear& linear : projection) {
    const Tensor input = linear.norm ? normalise(*linear.norm, x, renormed_) : x;
    const Tensor part = out.slice(1, column, column + linear.rows);
    column += linear.rows;
    const auto bias = linear.bias ? std::optional(linear.bias->view) : std::nullopt;
    if (const auto* weight = std::get_if<TernaryWeight>(&linear.weight)) {
      ternary_linear(context_, input, *weight, part, scratch_.bytes(), {bias, Activations::kInt8});
    } else {
      dense_linear(context_, input, std::get<Array>(linear.weight).view, part, scratch_.bytes());
      if (bias) accumulate(context_, *bias, part);
    }
  }
}

void Decoder::attention_block(int64_t index, const Inputs& inputs, const Tensor& hidden,
                              const Tensor& angles) {
  const Layer& layer = weights_.layers[index];
  const int64_t tokens = hidden.size(0);
  const int64_t heads = config_.heads;
  const int64_t rotated = heads + config_.kv_heads;
  const int64_t all_heads = rotated + config_.kv_heads;
  project(layer.qkv, normalise(layer.attention_norm, hidden, normed_),
          view_of(projected_, {tokens, all_heads * config_.dim}));

  const Tensor qkv = view_of(projected_, {tokens, all_heads, config_.dim});
  const Tensor cache = cache_.view.select(0, index).permute({0, 1, 3, 2, 4});
  const Tensor k_cache = cache.select(0, 0);
  const Tensor v_cache = cache.select(0, 1);
  rope(context_, angles, qkv.slice(1, 0, rotated));
  cache_write(context_, qkv.slice(1, heads, rotated), qkv.slice(1, rotated, all_heads), k_cache,
              v_cache, inputs.slots);
  paged_attention(context_, qkv.slice(1, 0, heads), k_cache, v_cache, inputs.page_table,
                  inputs.seq_lens, view_of(mixed_, sizes_.dtype, {tokens, heads, config_.dim}),
                  scratch_.bytes(), {.q_starts = inputs.q_starts});

  Tensor mixed = view_of(mixed_, sizes_.dtype, {tokens, heads * config_.dim});
  if (layer.attention_sub_norm) mixed = normalise(*layer.attention_sub_norm, mixed, normed_);
  const Tensor update = view_of(projected_, hidden.shape());
  project(layer.attention_out, mixed, update);
  accumulate(context_, update, hidden);
}

void Decoder::mlp_block(const Layer& layer, const Tensor& hidden) {
  const int64_t inner = config_.intermediate;
  const Tensor gate_up = view_of(projected_, {hidden.size(0), 2 * inner});
  project(layer.gate_up, normalise(layer.mlp_norm, hidden, normed_), gate_up);

  // A squared gate can overflow f16, so it stays f32 until a norm or a quantiser has scaled it.
  const bool scaled_next =
      layer.mlp_sub_norm || std::holds_alternative<TernaryWeight>(layer.down.front().weight);
  Tensor mixed = view_of(mixed_, scaled_next ? DType::kF32 : sizes_.dtype, {hidden.size(0), inner});
  gated_activation(context_, config_.gate, gate_up.slice(1, 0, inner),
                   gate_up.slice(1, inner, 2 * inner), mixed);
  if (layer.mlp_sub_norm) mixed = normalise(*layer.mlp_sub_norm, mixed, normed_);
  const Tensor update = view_of(projected_, hidden.shape());
  project(layer.down, mixed, update);
  accumulate(context_, update, hidden);
}

void Decoder::forward(std::span<const Chunk> chunks) {
  const Inputs inputs = upload_inputs(chunks);
  const Tensor hidden = hidden_.view.slice(0, 0, inputs.tokens.size(0));
  const Tensor angles = angles_.view.slice(0, 0, inputs.tokens.size(0));
  embedding(context_, weights_.embedding.view, inputs.tokens, hidden);
  rope_angles(context_, inputs.positions, weights_.rope_frequencies.view, angles);
  for (int64_t index = 0; index < config_.layers; ++index) {
    attention_block(index, inputs, hidden, angles);
    mlp_block(weights_.layers[index], hidden);
  }
}

Tensor Decoder::head(const Tensor& hidden) {
  const Tensor out = logits_.view.slice(0, 0, hidden.size(0));
  project(weights_.head, normalise(weights_.final_norm, hidden, normed_), out);
  return out;
}

std::vector<int32_t> Decoder::draw(std::span<const Draw> draws) {
  const int64_t count = std::ssize(draws);
  if (count == 0) return {};
  std::vector<int32_t> rows;
  std::vector<float> values;
  for (const Draw& one : draws) {
    rows.push_back(one.row);
    values.insert(values.end(), one.settings.begin(), one.settings.end());
  }
  const Tensor row_tensor = view_of(indices_, {count});
  const Tensor settings = settings_.view.slice(0, 0, count);
  upload(context_, rows.data(), row_tensor);
  upload(context_, values.data(), settings);

  const Tensor picked = view_of(mixed_, {count, config_.hidden});
  const Tensor drawn = drawn_.view.slice(0, 0, count);
  embedding(context_, hidden_.view, row_tensor, picked);
  sample(context_, head(picked), settings, drawn, scratch_.bytes());
  std::vector<int32_t> tokens(count);
  download(context_, drawn, tokens.data());
  return tokens;
}

void Decoder::logits(int64_t rows, float* out) {
  for (int64_t first = 0; first < rows; first += kMaxSequences) {
    const Tensor hidden = hidden_.view.slice(0, first, std::min(first + kMaxSequences, rows));
    download(context_, head(hidden), out + first * config_.vocab);
  }
}

}  // namespace trine
