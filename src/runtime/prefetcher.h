// What a team's threads do while they wait: each prefetches its own share of the memory that the
// next few loops will read. A decode step is bound by memory, which this keeps busy during the
// stages that have little parallel work.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <span>

#include "runtime/shared_loop.h"

namespace trine {

// One small weight can be prefetched long before a wait ends, so threads look further.
inline constexpr int kLoopsAhead = 3;

// The upcoming loops, which the caller writes and all threads read. A prefetch cannot fault, so a
// reader may see parts of two forecasts, or memory that has been freed.
class alignas(kUnsharedBytes) Forecast {
 public:
  struct Share {
    uintptr_t begin = 0;
    int64_t bytes = 0;
  };

  void announce(int threads, std::span<const Upcoming> loops);
  // The memory that a thread will start on in one of the loops.
  Share share(int loop, int thread) const;

 private:
  struct Loop {
    std::atomic<uintptr_t> data = 0;
    std::atomic<int64_t> tasks = 0;
    std::atomic<int64_t> task_bytes = 0;
  };

  std::atomic<int> threads_ = 1;
  std::array<Loop, kLoopsAhead> loops_;
};

// One thread's progress through its shares.
class Prefetcher {
 public:
  // Takes the latest forecast. Progress in a share that is still to come is kept.
  void follow(const Forecast& forecast, int thread);
  // Prefetches a little more, or returns false if there is no more.
  bool advance();

 private:
  struct Run {
    Forecast::Share share{};
    int64_t done = 0;  // In bytes, which within a window are not the first ones.
  };

  std::array<Run, kLoopsAhead> runs_;
};

}  // namespace trine
