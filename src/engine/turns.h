// A lock that threads get in the order that they asked, and whose wait can be interrupted. A plain
// mutex would let a thread that steps in a loop keep the others out for ever.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <functional>
#include <mutex>
#include <set>

namespace trine {

// Called now and then during a wait, with no lock held. It ends the wait by throwing.
using Interrupt = std::function<void()>;

// The caller's own mutex guards this object, and is locked in every call.
class Turns {
 public:
  // Returns true with the turn taken, or false without it as soon as `is_needless` holds.
  bool take(std::unique_lock<std::mutex>& lock, const Interrupt& interrupt = {},
            const std::function<bool()>& is_needless = {});
  void give_back();
  bool is_taken() const { return is_taken_; }
  // For the child of a fork, in which the threads that were waiting do not exist.
  void reset();

 private:
  std::condition_variable changed_;
  std::set<uint64_t> waiting_;  // Tickets.
  uint64_t next_ticket_ = 0;
  bool is_taken_ = false;
};

}  // namespace trine
