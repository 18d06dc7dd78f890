// Mistral has a sliding window in every layer, or in those that layer_types names.
#include "models/architecture.h"
#include "models/standard_decoder.h"

namespace trine::architectures {
namespace {

ModelSpec describe(const JsonObject& config) {
  return standard_decoder(config, {.max_positions = 131072, .kv_heads = 8},
                          SlidingWindow{window_keys(config)});
}

}  // namespace

Architecture mistral() { return {"MistralForCausalLM", "mistral", describe}; }

}  // namespace trine::architectures
