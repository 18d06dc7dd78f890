#pragma once

#include "io/json.h"
#include "models/spec.h"

namespace trine {

// Sets rope_frequencies and rope_magnitude from config.json, once the sizes are known. YaRN may
// also raise max_positions.
void read_rope(const JsonObject& file, double default_theta, ModelSpec& spec);

}  // namespace trine
