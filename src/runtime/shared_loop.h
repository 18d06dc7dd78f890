// The tasks of one parallel loop, which threads claim by work stealing.
//
// Consecutive tasks are grouped into pieces, and each thread is given an equal share of consecutive
// pieces. It claims them one at a time from the front, which keeps its reads sequential, and then
// steals from the back of the other shares. The loop ends when every piece is done, and not when
// every thread has come, so a thread that is asleep or descheduled delays only a piece that it has
// claimed.
//
// The object serves one loop after another. A thread reads a loop's description only after it has
// claimed a piece, which keeps that loop from ending. So a late thread may call work() at any time.
#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <mutex>
#include <vector>

#include "runtime/parallel.h"

namespace trine {

// Two cache lines, since x86 processors fetch lines in pairs.
inline constexpr int kUnsharedBytes = 128;

class SharedLoop {
 public:
  // How `count` tasks are divided among `threads`.
  struct Division {
    Division(int threads, int64_t count);
    int64_t first_piece(int thread) const { return pieces * thread / sharers; }

    int64_t piece_tasks;
    int64_t pieces;
    int sharers;  // The threads that get a share.
  };

  explicit SharedLoop(int capacity) : shares_(capacity) {}

  // Whether the calling thread is running a task of any loop.
  static bool is_in_task();

  // Opens a loop, and returns how many threads got a share. The previous loop must be done, and
  // `body` must live until this one is.
  int start(int threads, int64_t count, const TaskRef& body);
  // Runs pieces until none is left to claim. Returns whether this call finished the loop.
  //
  // If `yields`, the thread regularly offers its core to others between two pieces. Where it shares
  // the core, the scheduler then seldom has to preempt it in the middle of one.
  bool work(int thread, bool yields);
  bool has_share(int thread) const { return !shares_[thread].range.load().is_empty(); }
  bool is_done() const { return unfinished_.load() == 0; }
  // Throws the exception of the lowest task that failed, if any. The loop must be done.
  void rethrow();

 private:
  // The unclaimed pieces of a share. It also holds the number of sharers, so that the claim itself
  // turns away a late thread whose number is too high for the loop that is now open.
  struct alignas(8) Range {
    bool is_empty() const { return begin == end; }

    uint16_t begin = 0;
    uint16_t end = 0;
    int32_t sharers = 0;
  };
  struct alignas(kUnsharedBytes) Share {
    std::atomic<Range> range{};
  };

  // Returns the number of a piece, or -1 if the thread can claim none from this owner's share.
  int claim(int thread, int owner);
  void run_piece(int piece, int thread);

  std::vector<Share> shares_;
  const TaskRef* body_ = nullptr;
  int64_t count_ = 0;
  int64_t piece_tasks_ = 0;

  alignas(kUnsharedBytes) std::atomic<int64_t> unfinished_ = 0;
  std::mutex error_mutex_;
  std::exception_ptr error_;
  int64_t failed_task_ = 0;
};

}  // namespace trine
