// The name and the valid values of each field of GenerateOptions. The bindings read the options by
// these names, and the struct itself then travels to the sampling kernels.
#pragma once

#include <cmath>

#include "core/fail.h"
#include "trine/generate_options.h"

namespace trine {

// Calls visit(name, field) for each option.
template <class Visit>
void for_each_option(GenerateOptions& options, Visit visit) {
  visit("max_tokens", options.max_tokens);
  visit("temperature", options.temperature);
  visit("top_k", options.top_k);
  visit("top_p", options.top_p);
  visit("seed", options.seed);
  visit("ignore_eos", options.ignore_eos);
}

inline void check_options(const GenerateOptions& options) {
  if (options.max_tokens < 0) {
    fail("Model.generate: max_tokens must not be negative, got ", options.max_tokens);
  }
  if (!std::isfinite(options.temperature) || options.temperature < 0) {
    fail("Model.generate: temperature must be finite and at least 0, got ", options.temperature);
  }
  if (options.top_k < 0) fail("Model.generate: top_k must not be negative, got ", options.top_k);
  if (std::isnan(options.top_p) || options.top_p <= 0 || options.top_p > 1) {
    fail("Model.generate: top_p must be above 0 and at most 1, got ", options.top_p);
  }
}

}  // namespace trine
