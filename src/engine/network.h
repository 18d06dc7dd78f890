// The forward pass of a ModelSpec over a paged KV cache. It calls ops, and knows neither the device
// nor the format of any weight.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "engine/head.h"
#include "engine/mixture.h"
#include "models/weights.h"

namespace trine {

struct DecoderSizes {
  DType dtype = DType::kF32;
  DType cache_dtype = DType::kF32;
  int64_t pages = 0;
  int64_t max_context = 0;
  int64_t step_tokens = 0;  // The most tokens in a batch.
  int64_t max_batch = 128;  // The most sequences in a batch.
  // Whether steps fix the order of their sums. Only the GPU needs telling.
  bool batch_invariant = false;
};

// The bytes of keys and values that one page holds, over all layers.
size_t page_bytes(const ModelSpec& spec, DType cache_dtype);

class Network {
 public:
  // A batch on the device.
  struct Inputs {
    Tensor ids, positions, slots, seq_lens, page_table;
    std::optional<Tensor> q_starts;
    Tensor draw_rows;  // The rows to sample from, in rising order.
    std::span<const SampleRow> samples;
    bool screened = false;              // What head().screens() said of the draws.
    bool rows_read_each_other = false;  // As in RopeParams.
  };

  Network(const Context& context, const ModelSpec& spec, Weights weights,
          const DecoderSizes& sizes);

  const Head& head() const { return head_; }
  // Runs the layers, which write their keys and values to the cache, and then the head for
  // the rows to sample from.
  void forward(const Launcher& to, const Inputs& inputs) const;
  // Computes the logits of some rows of the latest batch, which had so many tokens.
  Tensor logits(int64_t tokens, const Tensor& rows) const {
    return head_.logits(context_, hidden_.view.slice(0, 0, tokens), rows);
  }

 private:
  void attention_block(const Launcher& to, int64_t index, const Inputs& inputs) const;
  void mlp_block(const Launcher& to, int64_t index, int64_t tokens) const;
  size_t scratch_bytes() const;

  const Context& context_;
  const ModelSpec& spec_;
  Weights weights_;
  DecoderSizes sizes_;
  Head head_;
  Mixture mixture_;
  Array cache_;  // [layers, 2, pages, kv_heads, page_size, dim]

  // Buffers for a full batch.
  Array angles_;
  Array hidden_;     // The residual stream, which is always f32.
  Array projected_;  // q, k and v, or the gate and up values.
  Array attended_;
  Array scratch_;
};

}  // namespace trine
