// Chooses the tokens of each step among the running requests: continuous batching with chunked
// prefill. Every request that is decoding gets a token, and prompts share the rest.
//
// Batches run in the order that they are submitted, so pages may change hands while one is in
// flight.
//
// With batch invariance, a token's bits depend on whether it is summed in the order of prefill or
// of decode. So a request's prompt always takes the first, and its generated tokens the second:
// - Batches of prompt tokens and batches of decode tokens take turns.
// - Only pages that hold nothing but a prompt's tokens enter the prefix cache.
// - A preempted request recomputes its generated tokens in decode steps, and discards their draws.
//
// A constrained request's next token runs through the layers before its mask is known. If the mask
// has still not come when the draw is due, the request stalls, and runs that token again later.
//
// In speculative decoding each guess is drawn as any token in its place would be, with that place's
// random number, and is accepted if the draw equals it. So guesses never change a request's tokens.
#pragma once

#include <cstdint>
#include <deque>
#include <string>
#include <vector>

#include "engine/run_queue.h"

namespace trine {

struct SchedulerOptions {
  std::vector<int64_t> stop_tokens{};
  // Whether to keep a batch in flight between steps, so that the device works while the host does.
  // A decode step is then submitted even before the previous one's tokens have been collected.
  bool overlap = false;
  // The most tokens of prompts in a step that another caller's decoding waits for, unless it has
  // more decode tokens than that.
  int64_t shared_step_tokens = INT64_MAX;
  DType dtype = DType::kF32;  // Of the activations, to explain logits that are not finite.
  DraftCosts draft{};
};

class Scheduler {
 public:
  struct Guesses {
    int64_t made = 0;
    int64_t accepted = 0;
  };

  Scheduler(RunQueue& queue, Runner& runner, SchedulerOptions options);

  // Each id must be higher than those before it.
  void add(RequestId id, Arrival arrival);
  // These two do nothing if the request has ended.
  void allow(RequestId id, Mask mask);
  void cancel(RequestId id);
  std::vector<Event> step();
  bool idle() const { return queue_.running().empty() && queue_.waiting() == 0 && events_.empty(); }
  Guesses guesses() const { return guesses_; }

 private:
  static constexpr RequestId kNobody = -1;

  // How many tokens of a request go into a batch.
  struct Share {
    Request* request;
    int64_t tokens;
  };
  // Rows whose logits or scores a request wants.
  struct Read {
    RequestId id;
    int64_t first_row;
    int64_t rows;
  };
  // A batch in flight, which has been submitted but not collected.
  struct Flight {
    std::vector<RequestId> draws;  // kNobody stands for a draw that is to be discarded.
    std::vector<Read> reads;
    bool awaits_adjustments = false;
    bool decodes = false;  // Whether it holds only decode tokens, and no guesses.
    bool reads_freed_pages = false;
  };

  bool can_follow() const;
  SumOrder choose_order();
  int64_t room_for_prompts(int64_t decode_tokens) const;
  std::vector<Share> choose_shares(SumOrder order, bool follows);
  std::vector<int64_t> plan_guesses_for(std::span<const Share> shares) const;
  bool would_guess() const;
  bool add_guesses(std::vector<Share>& shares);
  void submit(bool follows);
  void draw(Flight& flight);
  void collect();
  void read(const Flight& flight);
  void accept(Request& request, std::span<Drawn> drawn);
  bool append(Request& request, Drawn drawn);
  void end_with_error(Request& request, DrawFailure failure);

  RunQueue& queue_;
  Runner& runner_;
  SchedulerOptions options_;
  Guesses guesses_;
  std::deque<Flight> flights_;
  SumOrder last_order_ = SumOrder::kDecode;
  std::vector<Event> events_;  // For the next step to return.
};

}  // namespace trine
