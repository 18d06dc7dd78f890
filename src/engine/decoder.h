// The forward pass over a paged cache. It calls ops and knows no device.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "engine/batch.h"
#include "engine/config.h"
#include "engine/weights.h"

namespace trine {

struct DecoderSizes {
  DType dtype = DType::kF32;
  DType cache_dtype = DType::kF32;
  int64_t pages = 0;
  int64_t max_context = 0;
  int64_t step_tokens = 0;  // The most tokens in a batch.
};

// Bytes of keys and values that one page holds, over all layers.
size_t page_bytes(const Config& config, DType cache_dtype);

class Decoder {
 public:
  Decoder(const Context& context, const Config& config, Weights weights, const DecoderSizes& sizes);

  // Runs the layers over the chunks' tokens, whose keys and values go into the cache.
  void forward(std::span<const Chunk> chunks);
  // These two read what the last forward left. Rows count its tokens, and both wait for the device.
  std::vector<int32_t> draw(std::span<const Draw> draws);
  void logits(int64_t rows, float* out);

 private:
  struct Inputs {
    Tensor tokens, positions, slots, seq_lens, page_table;
    std::optional<Tensor> q_starts;
  };

  Inputs upload_inputs(std::span<const Chunk> chunks);
  void attention_block(int64_t index, const Inputs& inputs, const Tensor& hidden,
                       const Tensor& angles);
  void mlp_block(const Layer& layer, const Tensor& hidden);
  Tensor head(const Tensor& hidden);
  Tensor normalise(const Norm& norm, const Tensor& x, const Array& buffer);
  void project(const Projection& projection, const Tensor& x, const Tensor& out);
  size_t scratch_bytes() const;

  const Context& context_;
  const Config& config_;
  Weights weights_;
  DecoderSizes sizes_;
  Array cache_;  // [layers, 2, pages, kv_heads, page_size, dim]

  // Buffers for a full batch. Each holds one thing at a time.
  Array indices_;
  Array settings_;
  Array drawn_;
  Array angles_;
  Array hidden_;     // The residual stream, always f32.
  Array normed_;     // The input of a projection.
  Array renormed_;   // The same after a projection's own norm.
  Array projected_;  // The output of a projection.
  Array mixed_;      // The output of attention or of the gate.
  Array logits_;
  Array scratch_;
};

}  // namespace trine
