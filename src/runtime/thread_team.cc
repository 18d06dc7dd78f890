#include "runtime/thread_team.h"

#include <linux/futex.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <system_error>
#include <thread>

#include "runtime/host_cores.h"

namespace trine {
namespace {

constexpr std::chrono::microseconds kSpinTime{300};

void relax() {
#ifdef __x86_64__
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

}  // namespace

template <class Condition>
void ThreadTeam::wait_until(int thread, const Condition& is_ready) {
  using Clock = std::chrono::steady_clock;
  constexpr int kChecksPerYield = 64;
  auto& [asleep, prefetcher] = seats_[thread];
  if (is_ready()) return;
  prefetcher.follow(forecast_, thread);
  while (!is_ready() && prefetcher.advance()) {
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
    while (hired_ < threads) {
      std::thread worker(&ThreadTeam::serve, this, hired_++);
      pthread_setname_np(worker.native_handle(), "trine");
      allow_cpus(worker);
      worker.detach();
    }
  } catch (const std::system_error&) {
    hired_ = capacity();  // The system has no more threads, so those we have steal the shares.
  }
}

void ThreadTeam::serve(int thread) {
  while (true) {
    wait_until(thread, [&] { return loop_.has_share(thread); });
    if (loop_.work(thread, /*yields=*/true)) seats_[0].wake();
  }
}

void ThreadTeam::run(int threads, int64_t count, const TaskRef& body,
                     std::span<const Upcoming> upcoming) {
  hire(static_cast<int>(std::min<int64_t>(threads, count)));
  const int sharers = loop_.start(threads, count, body);
  // One fence for all the shares lets their cache misses overlap.
  std::atomic_thread_fence(std::memory_order_seq_cst);
  for (int thread = 1; thread < sharers; ++thread) seats_[thread].wake();
  forecast_.announce(threads, upcoming);
  // Only the caller can start the next loop, so it holds on to its core.
  loop_.work(0, /*yields=*/false);
  wait_until(0, [&] { return loop_.is_done(); });
  loop_.rethrow();
}

}  // namespace trine
