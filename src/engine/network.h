// The forward pass over a paged cache. It calls ops and knows no device.
#pragma once

#include <cstdint>
#include <optional>

#include "models/config.h"
#include "models/weights.h"
#include "ops/decoder_ops.h"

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

class Network {
 public:
  // A batch on the device.
  struct Inputs {
    Tensor ids, positions, slots, seq_lens, page_table;
    std::optional<Tensor> q_starts;
    Tensor draw_rows;  // Rising.
    std::span<const SampleRow> samples;
    Tensor drawn;  // The output, which may take the place of ids.
  };

  Network(const Context& context, const Config& config, Weights weights, const DecoderSizes& sizes);

  // Runs the layers, whose keys and values go into the cache, and draws.
  void forward(const Launcher& to, const Inputs& inputs);
  // Of rows of the latest batch.
  Tensor logits(int64_t first, int64_t last) {
    return head(context_, hidden_.view.slice(0, first, last));
  }

 private:
  void attention_block(const Launcher& to, int64_t index, const Inputs& inputs,
                       const Tensor& hidden, const Tensor& angles);
  void mlp_block(const Launcher& to, const Layer& layer, const Tensor& hidden);
  Tensor head(const Launcher& to, const Tensor& hidden);
  void project(const Launcher& to, const Projection& projection, Tensor x, const Tensor& out,
               const LinearFusion& fusion);
  void multiply(const Launcher& to, const Linear& linear, const Tensor& x, const Tensor& out);
  Tensor normalise(const Launcher& to, const RmsNorm& norm, const Tensor& x, const Array& buffer);
  size_t scratch_bytes() const;

  const Context& context_;
  const Config& config_;
  Weights weights_;
  DecoderSizes sizes_;
  Array cache_;  // [layers, 2, pages, kv_heads, page_size, dim]

  // Buffers for a full batch. Each holds one thing at a time.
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
