// Llama, and the many models that are saved as one, such as SmolLM2, Falcon3 and TriLM.
#include "models/architecture.h"
#include "models/standard_decoder.h"

namespace trine::architectures {
namespace {

ModelSpec describe(const JsonObject& config) {
  ModelSpec spec = standard_decoder(config, {});
  for (LayerSpec& layer : spec.layers) {
    layer.qkv.set_bias(config.flag("attention_bias", false));
    layer.attention_out.set_bias(config.flag("attention_bias", false));
    layer.gate_up.set_bias(config.flag("mlp_bias", false));
    layer.down.set_bias(config.flag("mlp_bias", false));
  }
  return spec;
}

}  // namespace

Architecture llama() { return {"LlamaForCausalLM", "llama", describe}; }

}  // namespace trine::architectures
