#include "runtime/shared_loop.h"

#include <algorithm>
#include <chrono>
#include <thread>
#include <utility>

#include "core/arithmetic.h"

namespace trine {
namespace {

constexpr int64_t kPiecesPerThread = 128;
// Far below the scheduler's time slice, and far above the cost of the system call.
constexpr std::chrono::microseconds kYieldInterval{100};

thread_local bool in_task = false;

}  // namespace

SharedLoop::Division::Division(int threads, int64_t count)
    : piece_tasks(ceil_div(count, std::min<int64_t>(threads * kPiecesPerThread, UINT16_MAX))),
      pieces(ceil_div(count, piece_tasks)),
      sharers(static_cast<int>(std::min<int64_t>(threads, pieces))) {}

bool SharedLoop::is_in_task() { return in_task; }

int SharedLoop::start(int threads, int64_t count, const TaskRef& body) {
  const Division division(threads, count);
  body_ = &body;
  count_ = count;
  piece_tasks_ = division.piece_tasks;
  unfinished_.store(division.pieces, std::memory_order_relaxed);
  for (int thread = 0; thread < division.sharers; ++thread) {
    shares_[thread].range.store(
        {static_cast<uint16_t>(division.first_piece(thread)),
         static_cast<uint16_t>(division.first_piece(thread + 1)), division.sharers},
        std::memory_order_release);
  }
  return division.sharers;
}

int SharedLoop::claim(int thread, int owner) {
  std::atomic<Range>& range = shares_[owner].range;
  for (Range seen = range.load(); !seen.is_empty() && thread < seen.sharers;) {
    Range rest = seen;
    const int piece = thread == owner ? rest.begin++ : --rest.end;
    if (range.compare_exchange_weak(seen, rest)) return piece;
  }
  return -1;
}

void SharedLoop::run_piece(int piece, int thread) {
  const int64_t first = piece * piece_tasks_;
  const int64_t end = first + std::min(piece_tasks_, count_ - first);
  in_task = true;
  for (int64_t task = first; task < end; ++task) {
    try {
      (*body_)(task, thread);
    } catch (...) {
      const std::lock_guard lock(error_mutex_);
      if (error_ && failed_task_ < task) continue;
      failed_task_ = task;
      error_ = std::current_exception();
    }
  }
  in_task = false;
}

bool SharedLoop::work(int thread, bool yields) {
  using Clock = std::chrono::steady_clock;
  // All threads write the one counter, so each reports several pieces at a time.
  int64_t unreported = 0;
  const auto report = [&] {
    const int64_t pieces = std::exchange(unreported, 0);
    return pieces > 0 && unfinished_.fetch_sub(pieces) == pieces;
  };
  Clock::time_point last_yield = yields ? Clock::now() : Clock::time_point();
  const int sharers = shares_[thread].range.load().sharers;
  for (int step = 0; step < sharers; ++step) {
    const int owner = (thread + step) % sharers;
    for (int piece = claim(thread, owner); piece >= 0; piece = claim(thread, owner)) {
      run_piece(piece, thread);
      ++unreported;
      if (!yields || Clock::now() - last_yield < kYieldInterval) continue;
      if (report()) return true;
      std::this_thread::yield();
      last_yield = Clock::now();
    }
    if (report()) return true;
  }
  return false;
}

void SharedLoop::rethrow() {
  if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
}

}  // namespace trine
