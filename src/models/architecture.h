// What a file in architectures/ provides. The file NAME.cc defines `Architecture
// architectures::NAME()`, and the build lists every such file, so nothing else needs to name it.
#pragma once

#include <vector>

#include "io/json.h"
#include "models/spec.h"

namespace trine {

struct Architecture {
  // How config.json names it, under "architectures" and under "model_type".
  const char* name;
  const char* model_type;
  ModelSpec (*describe)(const JsonObject& config);
};

// cmake/architectures.cmake writes the definition.
std::vector<Architecture> all_architectures();

}  // namespace trine
