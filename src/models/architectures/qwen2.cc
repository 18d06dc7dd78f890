// Qwen2 and Qwen2.5 have biases on q, k and v, and may have a sliding window in their later layers.
#include "models/architecture.h"
#include "models/standard_decoder.h"

namespace trine::architectures {
namespace {

ModelSpec describe(const JsonObject& config) {
  ModelSpec spec =
      standard_decoder(config, {.max_positions = 32768, .kv_heads = 32}, qwen_window(config));
  for (LayerSpec& layer : spec.layers) layer.qkv.set_bias(true);
  return spec;
}

}  // namespace

Architecture qwen2() { return {"Qwen2ForCausalLM", "qwen2", describe}; }

}  // namespace trine::architectures
