// BitNet b1.58 has a squared ReLU for its gate, and a further norm before each output projection.
#include "models/architecture.h"
#include "models/standard_decoder.h"

namespace trine::architectures {
namespace {

ModelSpec describe(const JsonObject& config) {
  ModelSpec spec = standard_decoder(
      config, {.activation = "relu2", .norm_epsilon = 1e-5, .rope_theta = 500000, .kv_heads = 5});
  for (LayerSpec& layer : spec.layers) {
    layer.qkv.set_bias(config.flag("attention_bias", false));
    layer.attention_out.set_bias(config.flag("attention_bias", false));
    layer.attention_out.norm = extra_norm(layer, "self_attn.attn_sub_norm");
    layer.down.norm = extra_norm(layer, "mlp.ffn_sub_norm");
  }
  return spec;
}

}  // namespace

Architecture bitnet() { return {"BitNetForCausalLM", "bitnet", describe}; }

}  // namespace trine::architectures
