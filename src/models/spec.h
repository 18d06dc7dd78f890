// A model as data: its sizes, and for each layer the names of its tensors and what is done with
// them. An architecture makes one from config.json, and the loader and the engine need nothing
// else.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "core/expert_params.h"
#include "models/quantization.h"

namespace trine {

class TensorSource;

// An RMSNorm, whose tensor is `module`.weight.
struct NormSpec {
  std::string module;
  float epsilon = 0;
};

// A linear layer, whose tensors are `module`.weight and perhaps `module`.bias.
struct LinearSpec {
  std::string module;
  int64_t rows = 0;
  bool has_bias = false;
};

// Linear layers that read the same input, such as q, k and v, and the norm that comes before them.
struct ProjectionSpec {
  void set_bias(bool has_bias) {
    for (LinearSpec& layer : layers) layer.has_bias = has_bias;
  }

  std::optional<NormSpec> norm;
  int64_t columns = 0;
  std::vector<LinearSpec> layers;
};

// A mixture of experts. Each has the layer's gate_up and down, whose modules are then named within
// the expert. A token takes the `chosen` experts to which the router gives the largest logits, and
// their results are weighted by the softmax of the logits.
struct ExpertsSpec {
  std::string router;  // Its module, a linear layer with no bias.
  std::string prefix;  // An expert's modules start with this, its number and a dot.
  int64_t count = 1;
  int64_t chosen = 1;
  bool normalised = false;  // Whether the softmax is over the chosen experts alone.
};

//   hidden += attention_out(attention(qkv(hidden)))
//   hidden += down(gate(gate_up(hidden)))
struct LayerSpec {
  std::string prefix;  // Of its modules, as in "model.layers.0.".
  ProjectionSpec qkv, attention_out, gate_up, down;
  Gate gate = Gate::kSilu;
  // These normalise each head, before RoPE.
  std::optional<NormSpec> q_norm{}, k_norm{};
  // The keys that a query sees, its own included, in a layer with a sliding window.
  std::optional<int64_t> window{};
  std::optional<ExpertsSpec> experts{};
};

struct ModelSpec {
  // The bytes of one token's keys and values, over all layers.
  size_t token_bytes(DType cache_dtype) const {
    return layers.size() * 2 * kv_heads * dim * size_of(cache_dtype);
  }

  std::string architecture;
  int64_t vocab = 0;
  int64_t hidden = 0;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t dim = 0;  // Of a head.
  int64_t max_positions = 0;

  std::string embedding;  // Its module.
  std::vector<LayerSpec> layers;
  ProjectionSpec head;
  bool tied_head = false;

  std::vector<float> rope_frequencies;  // [dim / 2]
  float rope_magnitude = 1;             // Multiplies the cosines and sines.
  std::vector<int64_t> stop_tokens;
  std::optional<Quantization> quantization;
};

// Refuses, by name, whatever the engine cannot run. It reads no weights.
ModelSpec read_spec(const TensorSource& source);

}  // namespace trine
