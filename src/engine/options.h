// The name and the valid values of each field of GenerateOptions. The bindings read the options by
// these names, and the struct itself then travels to the sampling kernels.
#pragma once

#include <algorithm>
#include <cmath>

#include "core/fail.h"
#include "core/logit_params.h"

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
  visit("min_p", options.min_p);
  visit("repetition_penalty", options.repetition_penalty);
  visit("presence_penalty", options.presence_penalty);
  visit("frequency_penalty", options.frequency_penalty);
  visit("logit_bias", options.logit_bias);
  visit("stop_token_ids", options.stop_token_ids);
  visit("n", options.n);
  visit("logprobs", options.logprobs);
  visit("prompt_logprobs", options.prompt_logprobs);
}

inline void check_options(const GenerateOptions& options, int64_t vocab) {
  const auto require = [](bool holds, const char* name, const char* rule, auto value) {
    if (!holds) fail("Model.generate: ", name, " must ", rule, ", got ", value);
  };
  const auto within = [&]<class T>(const char* name, T value, int64_t least, int64_t most) {
    if (value >= static_cast<T>(least) && value <= static_cast<T>(most)) return;
    fail("Model.generate: ", name, " must be from ", least, " to ", most, ", got ", value);
  };
  require(options.max_tokens >= 0, "max_tokens", "not be negative", options.max_tokens);
  require(std::isfinite(options.temperature) && options.temperature >= 0, "temperature",
          "be finite and at least 0", options.temperature);
  require(options.top_k >= 0, "top_k", "not be negative", options.top_k);
  require(options.top_p > 0 && options.top_p <= 1, "top_p", "be above 0 and at most 1",
          options.top_p);
  within("min_p", options.min_p, 0, 1);
  require(std::isfinite(options.repetition_penalty) && options.repetition_penalty > 0,
          "repetition_penalty", "be finite and above 0", options.repetition_penalty);
  within("presence_penalty", options.presence_penalty, -2, 2);
  within("frequency_penalty", options.frequency_penalty, -2, 2);
  within("the length of logit_bias", std::ssize(options.logit_bias), 0, vocab);
  for (const auto [token, bias] : options.logit_bias) {
    within("a token of logit_bias", token, 0, vocab - 1);
    require(bias < INFINITY, "a value of logit_bias", "be finite or minus infinity", bias);
  }
  within("the length of stop_token_ids", std::ssize(options.stop_token_ids), 0, vocab);
  for (const int32_t token : options.stop_token_ids) {
    within("a token of stop_token_ids", token, 0, vocab - 1);
  }
  within("n", options.n, 1, 4096);
  const int64_t alternatives = std::min<int64_t>(kMostAlternatives, vocab);
  within("logprobs", options.logprobs.value_or(0), 0, alternatives);
  within("prompt_logprobs", options.prompt_logprobs.value_or(0), 0, alternatives);
}

}  // namespace trine
