#include "engine/request.h"

#include <utility>

namespace trine {
namespace {

bool penalises(const GenerateOptions& options) {
  return options.repetition_penalty != 1 || options.presence_penalty != 0 ||
         options.frequency_penalty != 0;
}

}  // namespace

bool TokenEdits::are_needed(const GenerateOptions& options) {
  return penalises(options) || !options.logit_bias.empty();
}

TokenEdit& TokenEdits::edit_of(int32_t token) {
  const auto [place, is_new] = places_.try_emplace(token, edits_.size());
  if (is_new) edits_.push_back({.token = token});
  return edits_[place->second];
}

std::span<const TokenEdit> TokenEdits::after(std::span<const int32_t> tokens, int64_t prompt_length,
                                             const GenerateOptions& options) {
  if (counted_ == 0) {
    for (const auto [token, bias] : options.logit_bias) edit_of(token).bias += bias;
    if (options.repetition_penalty != 1) {
      for (const int32_t token : tokens.first(prompt_length)) edit_of(token).count = 0;
    }
    counted_ = prompt_length;
  }
  for (; penalises(options) && counted_ < std::ssize(tokens); ++counted_) {
    int32_t& count = edit_of(tokens[counted_]).count;
    count = std::max(count, 0) + 1;
  }
  return edits_;
}

Request::Request(RequestId number, Arrival arrival, PagePool& pool, int64_t max_context,
                 bool batch_invariant)
    : id(number),
      caller(arrival.caller),
      options(arrival.options),
      lists(std::move(arrival.lists)),
      tokens(std::move(arrival.prompt)),
      prompt_length(std::ssize(tokens)),
      max_length(prompt_length + std::min(options.max_tokens, max_context - prompt_length)),
      prefill_length(batch_invariant ? prompt_length : max_length),
      lease(pool),
      mask(std::move(arrival.mask)),
      is_constrained(mask != nullptr),
      logits(arrival.logits),
      read_length(options.prompt_logprobs ? prompt_length - 1 : 0) {
  if (logits != nullptr) read_length = prompt_length;
}

int64_t Request::room_to_guess() const {
  const bool is_decoding = submitted >= std::max(prompt_length, std::ssize(tokens) - 1);
  if (!is_decoding || is_constrained || penalises(options)) return 0;
  return max_length - submitted - 2;
}

Draw Request::draw_after(int64_t length, int64_t row) const {
  return {static_cast<int32_t>(row), {options, uniform_for(options.seed.value_or(0), length)}};
}

int64_t Request::reuse_pages() {
  // The last token always runs, for its logits.
  const std::span shared = std::span(tokens).first(std::min(shared_length(), run_length() - 1));
  return lease.reuse(shared, [this](int64_t end, std::span<const Logprobs> cached) {
    if (std::min(end, read_length) <= read) return true;
    // A page's last score is that of a token on the next page, so it may be another sequence's.
    return !cached.empty() && cached.back().chosen.token == tokens[end] &&
           std::ssize(cached.back().top) >= options.prompt_logprobs;
  });
}

void Request::start_at(int64_t position) {
  submitted = position;
  if (!cached_tokens) cached_tokens = position;
  for (; read < std::min(position, read_length); ++read) {
    scores.push_back(lease.score_after(read));
    scores.back().top.resize(options.prompt_logprobs.value_or(0));
  }
}

bool Request::gains_by_waiting_for(const Request& other) const {
  if (read < read_length && (other.read == other.read_length ||
                             other.options.prompt_logprobs < options.prompt_logprobs)) {
    return false;
  }
  const int64_t end = other.lease.published_tokens() + kPageSize;
  return end <= std::min({shared_length(), run_length() - 1, other.shared_length()}) &&
         std::ranges::equal(std::span(tokens).first(end), std::span(other.tokens).first(end));
}

bool Request::publish() {
  return lease.publish(std::span(tokens).first(std::min(submitted, shared_length())), scores);
}

Event Request::next_event() {
  const auto first = scores.begin() + std::exchange(reported_scores, std::ssize(scores));
  return {.request = id,
          .prompt_logprobs = {first, scores.end()},
          .cached_tokens = cached_tokens.value_or(0)};
}

}  // namespace trine
