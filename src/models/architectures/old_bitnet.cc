// 1bitLLM's reproductions of BitNet b1.58, which came before transformers had the architecture.
// They are Llamas with a further norm before each output projection. They store master weights, and
// the class alone says so: there is no quantization_config.
#include "models/architecture.h"
#include "models/standard_decoder.h"

namespace trine::architectures {
namespace {

ModelSpec describe(const JsonObject& config) {
  // Their layers ignore weight_bits, and always round to trits.
  if (const int64_t bits = config.count("input_bits", 64, 8); bits != 8) {
    config.fail("activations of ", bits, " bits (input_bits) are not supported; trine runs 8");
  }
  ModelSpec spec = standard_decoder(config, {});
  for (LayerSpec& layer : spec.layers) {
    for (ProjectionSpec* projection : {&layer.qkv, &layer.attention_out}) {
      projection->set_bias(config.flag("attention_bias", false));
    }
    layer.attention_out.norm = extra_norm(layer, "self_attn.inner_attn_ln");
    layer.down.norm = extra_norm(layer, "mlp.ffn_layernorm");
  }
  spec.quantization = {.storage = Quantization::Storage::kMasterWeights,
                       .float_modules = {"lm_head"}};
  return spec;
}

}  // namespace

// Their model_type is llama, which must go on meaning Llama, so only the class names them.
Architecture old_bitnet() { return {"BitnetForCausalLM", "BitnetForCausalLM", describe}; }

}  // namespace trine::architectures
