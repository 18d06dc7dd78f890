// Worker threads that help one caller at a time with its loops (shared_loop.h).
//
// A thread with nothing to do first prefetches for the next loop, then spins, and then sleeps. The
// spin is longer than the gaps within a step of the engine, so the team stays awake through a step,
// and a loop costs it no system call. A spinning thread keeps offering its core to others.
#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

#include "runtime/shared_loop.h"

namespace trine {

// Workers start when a loop first needs them, and never end, so a team must never be destroyed.
class ThreadTeam {
 public:
  explicit ThreadTeam(int capacity) : loop_(capacity), seats_(capacity) {}

  // The most threads of a loop, the caller included.
  int capacity() const { return static_cast<int>(seats_.size()); }
  void run(int threads, int64_t count, const TaskRef& body, const Upcoming& upcoming);

 private:
  // Where one thread waits. Seat 0 is the caller's.
  struct alignas(kUnsharedBytes) Seat {
    template <class Condition>
    void wait_until(const Condition& is_ready);
    void wake();
    // Prefetches a little more of the range, or returns false if there is no more.
    bool prefetch();

    std::atomic<uint32_t> asleep = 0;  // A futex.
    // The addresses to prefetch. A prefetch cannot fault, so they may be out of date.
    std::atomic<uintptr_t> ahead = 0;
    std::atomic<uintptr_t> ahead_end = 0;
    uintptr_t prefetched = 0;  // How far the seat's own thread has got.
  };

  void hire(int threads);
  void aim(int threads, const Upcoming& upcoming);
  [[noreturn]] void serve(int thread);

  SharedLoop loop_;
  std::vector<Seat> seats_;
  int hired_ = 1;
  const void* aimed_at_ = nullptr;
};

}  // namespace trine
