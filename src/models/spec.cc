#include "models/spec.h"

#include "io/tensor_source.h"
#include "models/architecture.h"

namespace trine {
namespace {

Architecture find_architecture(const JsonObject& config) {
  const std::vector<std::string> names = config.texts("architectures");
  const std::string name = names.empty() ? config.text("model_type") : names.front();
  std::string known;
  for (const Architecture& architecture : all_architectures()) {
    if (name == (names.empty() ? architecture.model_type : architecture.name)) return architecture;
    known += concat(known.empty() ? "" : ", ", architecture.name);
  }
  config.fail("the architecture ", name, " is not supported; trine runs ", known);
}

}  // namespace

ModelSpec read_spec(const TensorSource& source) {
  const JsonObject config = source.config();
  const Architecture architecture = find_architecture(config);
  ModelSpec spec = architecture.describe(config);
  spec.architecture = architecture.name;
  if (config.has("quantization_config")) {
    spec.quantization = Quantization::read(config.object("quantization_config"));
  }
  spec.stop_tokens = config.integers("eos_token_id");
  if (const std::optional<JsonObject> generation = source.generation_config()) {
    for (const int64_t token : generation->integers("eos_token_id")) {
      spec.stop_tokens.push_back(token);
    }
  }
  return spec;
}

}  // namespace trine
