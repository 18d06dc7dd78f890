// Says what the keys of a GGUF file say, in the words of transformers' config.json.
#pragma once

#include <string_view>

#include "io/gguf_file.h"
#include "io/gguf_tensors.h"
#include "io/json.h"

namespace trine {

struct GgufArchitecture {
  std::string_view name;  // The value of general.architecture, and the prefix of the model's keys.
  const char* model_type;
  const char* activation = "silu";
  // Whether the rows of q and k are ordered for a RoPE that turns neighbouring pairs.
  bool pairs_rows = false;
  bool has_int8_activations = false;
  bool has_experts = false;
};

// Refuses, by name, a model that the engine cannot run.
const GgufArchitecture& gguf_architecture(const GgufFile& file);

// No key tells of biases or of a tied head, so those follow from the tensors.
JsonObject gguf_config(const GgufFile& file, const GgufTensors& tensors);

}  // namespace trine
