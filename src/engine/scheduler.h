// Chooses the tokens of each step: continuous batching with chunked prefill, first come first
// served.
//
// A request is admitted once the pool can hold its prompt, and takes more pages as it grows. When
// pages run out, the youngest request is preempted. It later recomputes its own tokens as a prompt,
// apart from those that the prefix cache still has. The oldest request can have the whole pool, so
// it always ends.
//
// Batches run in the order that they are submitted, so pages may change hands while one is in
// flight.
//
// With batch invariance, a token's bits depend on whether it is summed in the order of prefill or
// of decode. So a request's prompt always takes the first, and its generated tokens the second:
// - Batches of prompt tokens and batches of decode tokens take turns.
// - Only pages that hold nothing but a prompt's tokens enter the prefix cache.
// - A preempted request recomputes its generated tokens in decode steps, and discards their draws.
#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <span>
#include <vector>

#include "engine/batch.h"
#include "engine/page_pool.h"
#include "trine/model.h"

namespace trine {

struct SchedulerOptions {
  int64_t max_context = 0;  // At most what the pool holds.
  int64_t step_tokens = 0;
  std::vector<int64_t> stop_tokens{};
  // Whether to keep a batch in flight between steps, so that the device works while the host does.
  // A decode step is then submitted even before the previous one's tokens have been collected.
  bool overlap = false;
  int64_t max_batch = 128;  // The most requests that run at once. At most step_tokens.
  bool batch_invariant = false;
};

class Scheduler {
 public:
  // The Decoder's functions of these names. Tests put their own here.
  struct Runner {
    std::function<void(const Batch&)> submit;
    std::function<std::vector<int32_t>()> collect;
  };

  Scheduler(PagePool& pool, Runner runner, SchedulerOptions options);

  // How many sequences of this length can run at once in a pool of so many pages.
  static int64_t sequences_held(int64_t pages, int64_t length);

  // The prompt and the options have been checked. Each id must be higher than those before it.
  void add(RequestId id, std::span<const int32_t> prompt, const GenerateOptions& options);
  std::vector<Event> step();
  void cancel(RequestId id);
  bool idle() const { return waiting_.empty() && running_.empty() && events_.empty(); }
  // After a step with no events, this means that other work holds the pages that a request needs.
  bool lacks_pages() const { return running_.empty() && !waiting_.empty(); }

  // These two let other work use the decoder and the pool between steps. The first waits for the
  // batches in flight. The second also preempts requests until so many pages are available, or none
  // is running.
  void collect_all();
  void make_room(int64_t pages);

 private:
  struct Request {
    explicit Request(PagePool& pool) : lease(pool) {}

    SumOrder next_order() const {
      return submitted < prefill_length ? SumOrder::kPrefill : SumOrder::kDecode;
    }
    // How many tokens its next chunk may have.
    int64_t next_tokens() const {
      return std::max<int64_t>(std::min(prefill_length, std::ssize(tokens)) - submitted, 1);
    }

    GenerateOptions options;
    uint64_t seed = 0;
    std::vector<int32_t> tokens;
    // How many of the tokens run as prefill whenever they have to be computed. Only these may be
    // shared through the prefix cache.
    int64_t prefill_length = 0;
    int64_t max_length = 0;
    int64_t submitted = 0;  // Tokens whose keys and values are in the cache, or on their way.
    PagePool::Lease lease;
  };

  static constexpr RequestId kNobody = -1;

  // A batch in flight, which has been submitted but not collected.
  struct Flight {
    std::vector<RequestId> draws;  // kNobody stands for a draw of a token that is already known.
    bool decodes = false;          // Whether it holds only decode tokens.
    bool reads_freed_pages = false;
  };

  void admit();
  void preempt_youngest();
  bool grow(RequestId id, int64_t length);
  bool can_follow() const;
  SumOrder choose_order();
  void submit(bool follows);
  void collect();
  Event append(RequestId id, Request& request, int32_t token) const;

  PagePool& pool_;
  Runner runner_;
  SchedulerOptions options_;
  // Every running request is older than every waiting one.
  std::map<RequestId, Request> running_;
  std::map<RequestId, Request> waiting_;
  std::deque<Flight> flights_;
  SumOrder last_order_ = SumOrder::kDecode;
  std::vector<Event> events_;  // For the next step to return.
};

}  // namespace trine
