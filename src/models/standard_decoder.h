// The decoder that Llama made standard: pre-norm layers of grouped-query attention with RoPE, and a
// gated MLP. Most architectures are this one with a few changes.
#pragma once

#include <cstdint>
#include <optional>

#include "io/json.h"
#include "models/spec.h"

namespace trine {

struct SlidingWindow {
  std::optional<int64_t> keys;  // Empty if the config turns the window off.
  int64_t first_layer = 0;      // Applies only to a config that has no layer_types.
};

// An architecture's values for the keys that config.json leaves out, as transformers has them.
struct DecoderDefaults {
  const char* activation = "silu";
  double norm_epsilon = 1e-6;
  double rope_theta = 10000;
  int64_t max_positions = 2048;
  std::optional<int64_t> kv_heads{};  // By default, as many as there are heads.
  std::optional<int64_t> dim{};       // By default, hidden_size / num_attention_heads.
  bool has_experts = false;  // Unless the architecture adds them, a config with any is refused.
};

// The result has no biases. Without `window`, a config that asks for a sliding window is refused.
ModelSpec standard_decoder(const JsonObject& config, const DecoderDefaults& defaults,
                           const std::optional<SlidingWindow>& window = {});

// The key sliding_window. It is 4,096 when absent, and null turns the window off.
std::optional<int64_t> window_keys(const JsonObject& config);
// Qwen's window, which use_sliding_window turns on for the layers from max_window_layers up.
SlidingWindow qwen_window(const JsonObject& config);

// Qwen3 normalises each head of q and k, and attention_bias gives all four projections a bias.
void add_qwen3_attention(const JsonObject& config, ModelSpec& spec);

// A further norm in a layer, with the same epsilon as its others.
NormSpec extra_norm(const LayerSpec& layer, const char* module);

}  // namespace trine
