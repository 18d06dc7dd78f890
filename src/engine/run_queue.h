// Decides which requests run, and so hold pages of the KV cache, and which wait.
//
// A request is admitted once the pool can hold its prompt, and takes more pages as it grows. The
// next to be admitted is the oldest of the caller that has the fewest running, and equal callers
// take turns. A request lets others pass while a running one is computing its prefix.
//
// Room is made by preempting the youngest request of the caller that has the most running. That
// happens when a running request needs a page, and when a caller with at least two fewer is
// waiting. The request later recomputes its own tokens as a prompt, apart from those that the
// prefix cache still has. The oldest running request can grow into the whole pool.
#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <vector>

#include "engine/request.h"

namespace trine {

struct RunLimits {
  int64_t max_context = 0;  // At most what the pool holds.
  int64_t step_tokens = 0;
  int64_t max_batch = 128;  // The most requests that run at once. At most step_tokens.
  bool batch_invariant = false;
};

class RunQueue {
 public:
  RunQueue(PagePool& pool, const RunLimits& limits) : pool_(pool), limits_(limits) {}

  // How many sequences of this length can run at once in a pool of so many pages.
  static int64_t sequences_held(int64_t pages, int64_t length);

  const RunLimits& limits() const { return limits_; }
  const PagePool& pool() const { return pool_; }
  const std::map<RequestId, Request*>& running() const { return running_; }
  int64_t waiting() const { return std::ssize(requests_) - std::ssize(running_); }
  // Null if the request has ended.
  Request* find(RequestId id);

  // Each id must be higher than those before it.
  Request& add(RequestId id, Arrival&& arrival);
  // Does nothing if the request has ended.
  void remove(RequestId id);

  // Returns whether it admitted a request, or would have if it might preempt another.
  bool admit(bool may_preempt);
  // Gives a running request the pages for `length` tokens, and preempts others if it must. Returns
  // false if it is the one that has to give way. It then keeps what it has.
  bool grow(Request& request, int64_t length);
  void preempt(Request& request);

 private:
  struct Caller {
    std::set<RequestId> waiting;
    int64_t running = 0;
    // Its place in the line. It goes to the back when a request starts, and a preemption gives it
    // back the place that it had before.
    int64_t ticket = 0;
    std::map<RequestId, int64_t> old_tickets;
  };

  Request* first_to_give_way() const;
  bool outranks(const Request& waiting, const Request& running) const;
  bool try_start(Request& request);
  void stop(Request& request);

  PagePool& pool_;
  RunLimits limits_;
  std::map<RequestId, Request> requests_;
  std::map<RequestId, Request*> running_;
  std::map<CallerId, Caller> callers_;  // Those that have requests.
  int64_t next_ticket_ = 0;
};

}  // namespace trine
