// One sequence on its way through the engine: its tokens, its pages, and what its caller wants.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <memory>
#include <span>
#include <unordered_map>
#include <vector>

#include "engine/batch.h"
#include "engine/lookup.h"
#include "engine/page_pool.h"
#include "trine/model.h"

namespace trine {

// The engine is shared fairly among callers, however many requests each has.
using CallerId = int64_t;

// The tokens that may come next, as in core/logit_params.h.
using Mask = std::shared_ptr<const std::vector<uint32_t>>;

// Receives the logits after every token of a prompt.
struct LogitsOut {
  std::span<float> values;
  std::atomic<int64_t> tokens_done = 0;
};

// A request whose prompt and options have been checked.
struct Arrival {
  std::vector<int32_t> prompt;
  GenerateOptions options{};
  CallerId caller = 0;
  std::shared_ptr<const void> lists{};  // Keeps the lists of the options alive.
  // If there is a mask for the first token, the request needs one for each later token too.
  Mask mask{};
  LogitsOut* logits = nullptr;
};

// The tokens whose logits a request changes: those that it biases, and those that it penalises.
class TokenEdits {
 public:
  static bool are_needed(const GenerateOptions& options);
  // `tokens` must start with those of the last call.
  std::span<const TokenEdit> after(std::span<const int32_t> tokens, int64_t prompt_length,
                                   const GenerateOptions& options);

 private:
  TokenEdit& edit_of(int32_t token);

  std::vector<TokenEdit> edits_;
  std::unordered_map<int32_t, int32_t> places_;
  int64_t counted_ = 0;
};

struct Request {
  Request(RequestId number, Arrival arrival, PagePool& pool, int64_t max_context,
          bool batch_invariant);

  bool generates() const { return max_length > prompt_length; }
  // How many of its tokens must run before it can draw, or end.
  int64_t run_length() const { return generates() ? std::ssize(tokens) : read_length; }
  // How many of those may be shared through the prefix cache.
  int64_t shared_length() const {
    return logits != nullptr ? 0 : std::min(prefill_length, run_length());
  }
  SumOrder next_order() const {
    return submitted < prefill_length ? SumOrder::kPrefill : SumOrder::kDecode;
  }
  // How many tokens its next chunk may have.
  int64_t next_tokens() const {
    return std::max<int64_t>(std::min(prefill_length, run_length()) - submitted, 1);
  }
  bool defers_draws() const {
    return is_constrained || options.logprobs || TokenEdits::are_needed(options);
  }
  // How many tokens it may guess in its next step. The draws of guesses all take one adjustment.
  int64_t room_to_guess() const;
  // The draw that follows its first `length` tokens.
  Draw draw_after(int64_t length, int64_t row) const;

  // Gives its empty lease the cached pages that it can use, and returns how many tokens they hold.
  int64_t reuse_pages();
  // Goes on after those pages.
  void start_at(int64_t position);
  // Whether `other` is about to cache pages that this one could then reuse.
  bool gains_by_waiting_for(const Request& other) const;
  // Caches the pages that have been written. Returns whether that freed one.
  bool publish();
  // An event with the log-probabilities of the prompt that no earlier event had.
  Event next_event();

  RequestId id;
  CallerId caller;
  GenerateOptions options;
  std::shared_ptr<const void> lists;
  std::vector<int32_t> tokens;
  int64_t prompt_length;
  int64_t max_length;
  // How many of the tokens run as prefill whenever they have to be computed.
  int64_t prefill_length;
  int64_t submitted = 0;  // Tokens whose keys and values are in the cache, or on their way.
  std::optional<int64_t> cached_tokens;  // What it found in the prefix cache at its first start.
  PagePool::Lease lease;

  Lookup lookup;
  std::vector<int32_t>
      draft;  // Its last token and the guesses after it, while those are in flight.

  TokenEdits edits;
  Mask mask;  // For the next token, once the caller has given it.
  bool is_constrained;
  bool is_stalled = false;  // Whether it has missed a draw for want of that mask.

  // The caller wants the logits or the scores that follow the first read_length tokens.
  LogitsOut* logits;
  int64_t read_length;
  int64_t read = 0;
  std::vector<Logprobs> scores;
  int64_t reported_scores = 0;
};

}  // namespace trine
