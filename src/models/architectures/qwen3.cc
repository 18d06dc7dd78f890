// Qwen3 normalises each head of q and k, and may have a sliding window in its later layers.
#include "models/architecture.h"
#include "models/standard_decoder.h"

namespace trine::architectures {
namespace {

ModelSpec describe(const JsonObject& config) {
  ModelSpec spec = standard_decoder(config, {.max_positions = 32768, .kv_heads = 32, .dim = 128},
                                    qwen_window(config));
  add_qwen3_attention(config, spec);
  return spec;
}

}  // namespace

Architecture qwen3() { return {"Qwen3ForCausalLM", "qwen3", describe}; }

}  // namespace trine::architectures
