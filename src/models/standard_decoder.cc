#include "models/standard_decoder.h"

#include <algorithm>

#include "io/file_limits.h"
#include "models/rope.h"

namespace trine {
namespace {

void read_sizes(const JsonObject& config, const DecoderDefaults& defaults, ModelSpec& spec) {
  spec.vocab = config.count("vocab_size", kMaxVocab);
  spec.hidden = config.count("hidden_size", kMaxLayerWidth);
  spec.heads = config.count("num_attention_heads", kMaxQueryHeads);
  const bool ungrouped = config.is_null("num_key_value_heads");
  spec.kv_heads = config.count("num_key_value_heads", spec.heads,
                               ungrouped ? spec.heads : defaults.kv_heads.value_or(spec.heads));
  spec.dim = config.count("head_dim", kMaxHeadDim, defaults.dim.value_or(spec.hidden / spec.heads));
  spec.max_positions =
      config.count("max_position_embeddings", kMaxPositions, defaults.max_positions);
  if (spec.heads % spec.kv_heads != 0) {
    config.fail("num_attention_heads must be a multiple of num_key_value_heads, got ", spec.heads,
                " and ", spec.kv_heads);
  }
  if (spec.dim == 0 || spec.dim % 2 != 0 || spec.dim > kMaxHeadDim) {
    config.fail("the size of a head must be even and from 2 to ", kMaxHeadDim, ", got ", spec.dim);
  }
}

void refuse_other_layers(const JsonObject& config, const DecoderDefaults& defaults) {
  if (!config.flag("is_causal", true)) config.fail("attention that is not causal is not supported");
  for (const char* key : {"num_experts", "num_local_experts", "n_routed_experts"}) {
    if (!defaults.has_experts && config.non_negative(key) > 1) {
      config.fail("mixtures of experts (", key, ") are not supported in this architecture");
    }
  }
}

Gate read_gate(const JsonObject& config, const DecoderDefaults& defaults) {
  const std::string activation = config.text("hidden_act", defaults.activation);
  if (activation == "silu" || activation == "swish") return Gate::kSilu;
  if (activation == "relu2") return Gate::kRelu2;
  config.fail("the activation ", activation, " is not supported; trine runs silu and relu2");
}

void set_windows(const JsonObject& config, const std::optional<SlidingWindow>& window,
                 ModelSpec& spec) {
  const std::vector<std::string> types = config.texts("layer_types");
  for (const std::string& type : types) {
    if (type == "full_attention") continue;
    if (type != "sliding_attention" || !window) {
      config.fail("the layer type ", type, " is not supported in this architecture");
    }
    if (!window->keys)
      config.fail("layer_types has sliding_attention, but the window is turned off");
    if (types.size() != spec.layers.size()) {
      config.fail("layer_types must list ", spec.layers.size(), " layers, got ", types.size());
    }
  }
  if (!window) {
    // transformers would ignore the key, although the model may have been trained with it.
    const double keys = config.has("layer_types") ? 0 : config.non_negative("sliding_window");
    if (keys > 0 && keys < static_cast<double>(spec.max_positions)) {
      config.fail("sliding-window layers (sliding_window) are not supported in this architecture");
    }
    return;
  }
  for (int64_t index = 0; index < std::ssize(spec.layers); ++index) {
    const bool slides = types.empty()
                            ? index >= window->first_layer
                            : index < std::ssize(types) && types[index] != "full_attention";
    if (slides) spec.layers[index].window = window->keys;
  }
}

}  // namespace

ModelSpec standard_decoder(const JsonObject& config, const DecoderDefaults& defaults,
                           const std::optional<SlidingWindow>& window) {
  ModelSpec spec;
  read_sizes(config, defaults, spec);
  refuse_other_layers(config, defaults);
  const int64_t layers = config.count("num_hidden_layers", kMaxLayers);
  const int64_t inner = config.count("intermediate_size", kMaxLayerWidth);
  const int64_t q_width = spec.heads * spec.dim;
  const int64_t kv_width = spec.kv_heads * spec.dim;
  const auto epsilon = static_cast<float>(config.positive("rms_norm_eps", defaults.norm_epsilon));
  const Gate gate = read_gate(config, defaults);

  spec.embedding = "model.embed_tokens";
  for (int64_t index = 0; index < layers; ++index) {
    const std::string prefix = concat("model.layers.", index, ".");
    const std::string attention = prefix + "self_attn.";
    const std::string mlp = prefix + "mlp.";
    spec.layers.push_back(
        {.prefix = prefix,
         .qkv = {NormSpec{prefix + "input_layernorm", epsilon},
                 spec.hidden,
                 {{attention + "q_proj", q_width},
                  {attention + "k_proj", kv_width},
                  {attention + "v_proj", kv_width}}},
         .attention_out = {std::nullopt, q_width, {{attention + "o_proj", spec.hidden}}},
         .gate_up = {NormSpec{prefix + "post_attention_layernorm", epsilon},
                     spec.hidden,
                     {{mlp + "gate_proj", inner}, {mlp + "up_proj", inner}}},
         .down = {std::nullopt, inner, {{mlp + "down_proj", spec.hidden}}},
         .gate = gate});
  }
  spec.head = {NormSpec{"model.norm", epsilon}, spec.hidden, {{"lm_head", spec.vocab}}};
  spec.tied_head = config.flag("tie_word_embeddings", false);
  set_windows(config, window, spec);
  read_rope(config, defaults.rope_theta, spec);
  return spec;
}

std::optional<int64_t> window_keys(const JsonObject& config) {
  if (config.is_null("sliding_window")) return std::nullopt;
  return config.count("sliding_window", kMaxAttentionLength, 4096);
}

SlidingWindow qwen_window(const JsonObject& config) {
  const double first_layer =
      std::min<double>(config.non_negative("max_window_layers", 28), kMaxLayers);
  return {config.flag("use_sliding_window", false) ? window_keys(config) : std::nullopt,
          static_cast<int64_t>(first_layer)};
}

void add_qwen3_attention(const JsonObject& config, ModelSpec& spec) {
  for (LayerSpec& layer : spec.layers) {
    layer.qkv.set_bias(config.flag("attention_bias", false));
    layer.attention_out.set_bias(config.flag("attention_bias", false));
    layer.q_norm = extra_norm(layer, "self_attn.q_norm");
    layer.k_norm = extra_norm(layer, "self_attn.k_norm");
  }
}

NormSpec extra_norm(const LayerSpec& layer, const char* module) {
  return {layer.prefix + module, layer.qkv.norm.value_or(NormSpec()).epsilon};
}

}  // namespace trine
