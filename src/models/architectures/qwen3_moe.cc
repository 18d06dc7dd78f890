// Qwen3-MoE has Qwen3's attention, with a sliding window in all layers or none. In most layers its
// MLP is a mixture of experts.
#include <algorithm>

#include "io/file_limits.h"
#include "models/architecture.h"
#include "models/standard_decoder.h"

namespace trine::architectures {
namespace {

void add_experts(const JsonObject& config, ModelSpec& spec) {
  // transformers 5 reads both keys, and writes the first.
  const char* key = config.has("num_local_experts") ? "num_local_experts" : "num_experts";
  if (config.non_negative(key, 1) == 0) return;
  // transformers 4 and 5 disagree on whether it would apply to the experts.
  if (config.has("quantization_config")) {
    config.fail("quantization_config is not supported in a mixture of experts");
  }
  const int64_t count = config.count(key, kMaxRoutedExperts, 128);
  const int64_t chosen = config.count("num_experts_per_tok", kMaxRoutedExperts, 8);
  if (chosen > count) {
    config.fail("num_experts_per_tok must be at most ", key, ", got ", chosen, " and ", count);
  }
  const int64_t inner = config.count("moe_intermediate_size", kMaxLayerWidth, 768);
  const int64_t step = config.count("decoder_sparse_step", kMaxLayers, 1);
  const std::vector<int64_t> plain = config.integers("mlp_only_layers");
  for (int64_t index = 0; index < std::ssize(spec.layers); ++index) {
    if ((index + 1) % step != 0 || std::ranges::count(plain, index) > 0) continue;
    LayerSpec& layer = spec.layers[index];
    layer.experts = {.router = layer.prefix + "mlp.gate",
                     .prefix = layer.prefix + "mlp.experts.",
                     .count = count,
                     .chosen = chosen,
                     .normalised = config.flag("norm_topk_prob", false)};
    layer.gate_up.layers = {{"gate_proj", inner}, {"up_proj", inner}};
    layer.down = {std::nullopt, inner, {{"down_proj", spec.hidden}}};
  }
}

ModelSpec describe(const JsonObject& config) {
  ModelSpec spec =
      standard_decoder(config, {.max_positions = 32768, .kv_heads = 4, .has_experts = true},
                       SlidingWindow{qwen_window(config).keys});
  add_qwen3_attention(config, spec);
  add_experts(config, spec);
  return spec;
}

}  // namespace

Architecture qwen3_moe() { return {"Qwen3MoeForCausalLM", "qwen3_moe", describe}; }

}  // namespace trine::architectures
