#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

namespace trine {

struct LogitBias {
  int32_t token = 0;
  float bias = 0;  // Minus infinity bans the token.
};

// How one request chooses its tokens, and when it ends. The logits pass through the bias, the
// penalties, the temperature, min_p, top_k and top_p, in that order.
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
  // Samples among the tokens whose probability is at least this share of the likeliest one's.
  float min_p = 0;
  // For each token of the prompt or the answer, divides a positive logit and multiplies a negative.
  float repetition_penalty = 1;
  // From -2 to 2. These are taken from the logit of a token that the answer holds: the first once,
  // and the second for each time.
  float presence_penalty = 0;
  float frequency_penalty = 0;
  // Model::add copies these two lists. The stop tokens end a request even with ignore_eos.
  std::span<const LogitBias> logit_bias{};
  std::span<const int32_t> stop_token_ids{};
  // The number of samples, up to 4,096. Sample i is a request of its own, and draws with seed + i.
  int64_t n = 1;
  // Ask for the log-probability of each new token, or of each token of the prompt after its first,
  // along with so many of the likeliest tokens, up to 20.
  std::optional<int64_t> logprobs{};
  std::optional<int64_t> prompt_logprobs{};
};

struct TokenLogprob {
  int32_t token = 0;
  float logprob = 0;
};

// The model's own log-probabilities at one position, before any option changes the logits.
struct Logprobs {
  TokenLogprob chosen;
  std::vector<TokenLogprob> top{};  // The likeliest tokens, in order.
};

}  // namespace trine
