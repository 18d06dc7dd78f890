// Worker threads that help one caller at a time with its loops (shared_loop.h).
//
// A thread with nothing to do first prefetches for the next loops, then spins, and then sleeps. The
// spin is longer than the gaps within a step of the engine, so the team stays awake through a step,
// and a loop costs it no system call. A spinning thread keeps offering its core to others.
#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

#include "runtime/prefetcher.h"
#include "runtime/shared_loop.h"

namespace trine {

// Workers start when a loop first needs them, and never end, so a team must never be destroyed.
class ThreadTeam {
 public:
  explicit ThreadTeam(int capacity) : loop_(capacity), seats_(capacity) {}

  // The most threads of a loop, the caller included.
  int capacity() const { return static_cast<int>(seats_.size()); }
  void run(int threads, int64_t count, const TaskRef& body, std::span<const Upcoming> upcoming);

 private:
  // Where one thread waits. Seat 0 is the caller's.
  struct alignas(kUnsharedBytes) Seat {
    void wake();

    std::atomic<uint32_t> asleep = 0;  // A futex.
    // The caller reads the futex in every loop, and the seat's own thread keeps writing this.
    alignas(kUnsharedBytes) Prefetcher prefetcher;
  };

  template <class Condition>
  void wait_until(int thread, const Condition& is_ready);
  void hire(int threads);
  [[noreturn]] void serve(int thread);

  SharedLoop loop_;
  Forecast forecast_;
  std::vector<Seat> seats_;
  int hired_ = 1;
};

}  // namespace trine
