#pragma once

#include <cstdint>
#include <optional>

namespace trine {

// How one request chooses its tokens, and when it ends.
struct GenerateOptions {
  // The most new tokens.
  int64_t max_tokens = 128;
  // Divides the logits. At 0, decoding is greedy.
  float temperature = 0;
  // Samples among this many of the likeliest tokens. 0 keeps them all.
  int64_t top_k = 0;
  // Samples among the likeliest tokens whose probabilities reach this sum.
  float top_p = 1;
  // Makes the samples repeatable. By default the seed is random.
  std::optional<uint64_t> seed{};
  // Goes on past the model's end-of-sequence tokens.
  bool ignore_eos = false;
};

}  // namespace trine
