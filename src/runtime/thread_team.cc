#include "runtime/thread_team.h"

#include <linux/futex.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <system_error>
#include <thread>
#include <utility>

namespace trine {
namespace {

constexpr std::chrono::microseconds kSpinTime{300};
// What a thread prefetches must still be in its L2 cache when the next loop starts.
constexpr int64_t kMostPrefetchedBytes = 256 << 10;

void relax() {
#ifdef __x86_64__
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

}  // namespace

bool ThreadTeam::Seat::prefetch() {
  constexpr uintptr_t kLine = 64;
  const uintptr_t begin = ahead.load(std::memory_order_relaxed);
  const uintptr_t end = ahead_end.load(std::memory_order_relaxed);
  if (end - begin > kMostPrefetchedBytes) return false;  // The caller has changed only one so far.
  if (prefetched < begin || prefetched > end) prefetched = begin;
  if (prefetched == end) return false;
  const uintptr_t stop = std::min(prefetched + 32 * kLine, end);
  for (uintptr_t line = std::exchange(prefetched, stop); line < stop; line += kLine) {
    __builtin_prefetch(reinterpret_cast<const void*>(line), 0, 2);  // NOLINT(*-int-to-ptr)
  }
  return true;
}

template <class Condition>
void ThreadTeam::Seat::wait_until(const Condition& is_ready) {
  using Clock = std::chrono::steady_clock;
  constexpr int kChecksPerYield = 64;
  while (!is_ready() && prefetch()) {
  }
  while (!is_ready()) {
    for (const auto deadline = Clock::now() + kSpinTime; Clock::now() < deadline;) {
      for (int check = 0; check < kChecksPerYield; ++check) {
        if (is_ready()) return;
        relax();
      }
      std::this_thread::yield();
    }
    // Either this thread sees the condition, or the one that makes it true sees the flag.
    asleep = 1;
    if (!is_ready()) syscall(SYS_futex, &asleep, FUTEX_WAIT_PRIVATE, 1, nullptr);
    asleep = 0;
  }
}

void ThreadTeam::Seat::wake() {
  if (asleep != 0 && asleep.exchange(0) != 0) syscall(SYS_futex, &asleep, FUTEX_WAKE_PRIVATE, 1);
}

void ThreadTeam::hire(int threads) {
  try {
    while (hired_ < threads) std::thread(&ThreadTeam::serve, this, hired_++).detach();
  } catch (const std::system_error&) {
    hired_ = capacity();  // The system has no more threads, so those we have steal the shares.
  }
}

void ThreadTeam::aim(int threads, const Upcoming& upcoming) {
  if (std::exchange(aimed_at_, upcoming.data) == upcoming.data || upcoming.tasks == 0) return;
  const SharedLoop::Division division(threads, upcoming.tasks);
  const auto start_of = [&](int thread) {
    const int64_t task = division.first_piece(thread) * division.piece_tasks;
    return reinterpret_cast<uintptr_t>(upcoming.data) +
           std::min(task, upcoming.tasks) * upcoming.task_bytes;
  };
  for (int thread = 0; thread < division.sharers; ++thread) {
    const uintptr_t begin = start_of(thread);
    seats_[thread].ahead.store(begin, std::memory_order_relaxed);
    seats_[thread].ahead_end.store(std::min(start_of(thread + 1), begin + kMostPrefetchedBytes),
                                   std::memory_order_relaxed);
  }
}

void ThreadTeam::serve(int thread) {
  pthread_setname_np(pthread_self(), "trine");
  while (true) {
    seats_[thread].wait_until([&] { return loop_.has_share(thread); });
    if (loop_.work(thread, /*yields=*/true)) seats_[0].wake();
  }
}

void ThreadTeam::run(int threads, int64_t count, const TaskRef& body, const Upcoming& upcoming) {
  hire(static_cast<int>(std::min<int64_t>(threads, count)));
  const int sharers = loop_.start(threads, count, body);
  // One fence for all the shares lets their cache misses overlap.
  std::atomic_thread_fence(std::memory_order_seq_cst);
  for (int thread = 1; thread < sharers; ++thread) seats_[thread].wake();
  aim(threads, upcoming);
  // Only the caller can start the next loop, so it holds on to its core.
  loop_.work(0, /*yields=*/false);
  seats_[0].wait_until([&] { return loop_.is_done(); });
  loop_.rethrow();
}

}  // namespace trine
