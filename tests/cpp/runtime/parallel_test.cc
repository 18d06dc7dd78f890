// The thread pool alone. `scripts/test-races` runs these under ThreadSanitizer.
#include "runtime/parallel.h"

#include <gtest/gtest.h>
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <csignal>
#include <ctime>
#include <latch>
#include <numeric>
#include <stdexcept>
#include <thread>
#include <vector>

#include "runtime/prefetcher.h"

namespace trine::test {
namespace {

using namespace std::chrono_literals;

// The plain writes also show ThreadSanitizer any two tasks that share a thread's number at once.
void expect_each_task_once(int threads, int64_t count) {
  std::vector<int> runs(count);
  std::vector<int64_t> by_thread(threads);
  parallel_for(threads, count, [&](int64_t task, int thread) {
    ++runs.at(task);
    ++by_thread.at(thread);
  });
  EXPECT_EQ(runs, std::vector<int>(count, 1)) << threads << " threads";
  EXPECT_EQ(std::reduce(by_thread.begin(), by_thread.end()), count);
}

// Returns the threads of a loop whose tasks wait for each other, by their numbers. A worker that is
// still leaving the loop before may steal another's only task, so it can take several tries.
std::vector<pthread_t> gather(int threads) {
  using Clock = std::chrono::steady_clock;
  for (int tries = 0; tries < 20; ++tries) {
    std::vector<pthread_t> found(threads);
    std::atomic<int> arrived = 0;
    const auto deadline = Clock::now() + 1s;
    parallel_for(threads, threads, [&](int64_t, int thread) {
      found[thread] = pthread_self();
      ++arrived;
      while (arrived < threads && Clock::now() < deadline) std::this_thread::yield();
    });
    if (std::ranges::count(found, pthread_t{}) == 0) return found;
  }
  throw std::runtime_error("some threads never joined a loop");
}

TEST(Parallel, RunsEachTaskOnce) {
  for (const int threads : {1, 2, 7, 3, 16}) {
    for (const int64_t count : {0, 1, 2, 5, 255, 257, 4099, 70001}) {
      expect_each_task_once(threads, count);
    }
  }
}

// Workers are still leaving one loop as the next, with fewer threads, begins.
TEST(Parallel, RunsShortLoopsBackToBack) {
  for (int round = 0; round < 2000; ++round) expect_each_task_once(8 - round % 7, 1 + round % 23);
}

TEST(Parallel, RethrowsTheLowestTasksErrorAfterAllTasks) {
  std::atomic<int> ended = 0;
  try {
    parallel_for(4, 1000, [&](int64_t task, int) {
      ++ended;
      if (task % 250 == 249) throw std::runtime_error(std::to_string(task));
    });
    ADD_FAILURE() << "nothing was thrown";
  } catch (const std::runtime_error& error) {
    EXPECT_STREQ(error.what(), "249");
  }
  EXPECT_EQ(ended, 1000);
  expect_each_task_once(4, 100);
}

TEST(Parallel, RunsANestedLoopOnTheThreadOfItsTask) {
  std::atomic<int> stayed = 0;
  parallel_for(3, 20, [&](int64_t, int) {
    const auto outer = std::this_thread::get_id();
    parallel_for(3, 50, [&](int64_t, int) { stayed += std::this_thread::get_id() == outer; });
  });
  EXPECT_EQ(stayed, 20 * 50);
}

TEST(Parallel, KeepsToTheThreadsThatItsScopeAllows) {
  const LoopScope scope({.most_threads = 2});
  parallel_for(8, 200, [](int64_t, int thread) {
    EXPECT_LT(thread, 2);
    std::this_thread::sleep_for(20us);
  });
}

TEST(Parallel, ServesCallersThatOverlap) {
  std::vector<std::jthread> callers(4);
  for (std::jthread& caller : callers) {
    caller = std::jthread([] {
      for (int round = 0; round < 200; ++round) expect_each_task_once(2 + round % 3, 37);
      gather(3);
    });
  }
}

TEST(Parallel, StealsTheRestOfASlowThreadsShare) {
  std::atomic<bool> is_first = true;
  std::latch others(99);
  parallel_for(3, 100, [&](int64_t, int) {
    is_first.exchange(false) ? others.wait() : others.count_down();
  });
  EXPECT_TRUE(others.try_wait());
}

std::atomic<bool> may_go_on, is_held;

TEST(Parallel, DoesNotWaitForAWorkerThatIsNotRunning) {
  const pthread_t worker = gather(3)[1];
  std::this_thread::sleep_for(5ms);
  may_go_on = is_held = false;
  const auto previous = std::signal(SIGUSR1, [](int) {
    for (is_held = true; !may_go_on;) usleep(1000);
  });
  pthread_kill(worker, SIGUSR1);
  while (!is_held) std::this_thread::yield();
  for (int round = 0; round < 20; ++round) expect_each_task_once(3, 100);
  may_go_on = true;
  EXPECT_EQ(gather(3)[1], worker);
  std::signal(SIGUSR1, previous);
}

TEST(Parallel, UsesNoCpuWhenIdleAndWakesAgain) {
  const std::vector<pthread_t> team = gather(4);
  clockid_t clock = 0;
  ASSERT_EQ(pthread_getcpuclockid(team[3], &clock), 0);
  const auto used = [&] {
    timespec time{};
    clock_gettime(clock, &time);
    return std::pair(time.tv_sec, time.tv_nsec);
  };
  bool has_stopped = false;
  for (int attempt = 0; attempt < 100 && !has_stopped; ++attempt) {
    const auto before = used();
    std::this_thread::sleep_for(30ms);
    has_stopped = used() == before;
  }
  EXPECT_TRUE(has_stopped);
  EXPECT_EQ(gather(4), team);
}

TEST(Parallel, PrefetchesMemoryThatIsGone) {
  const std::vector<Upcoming> gone(5, {.data = &is_held, .tasks = 5, .task_bytes = 1 << 30});
  const LoopScope scope({.upcoming = gone});
  gather(3);
  expect_each_task_once(3, 100);
}

TEST(Prefetcher, GoesThroughEachShareOnceOverSeveralWaits) {
  constexpr int64_t kTaskBytes = 32 << 10;
  const std::vector<std::byte> memory(2);
  const std::vector<Upcoming> loops{{memory.data(), 4, kTaskBytes}, {&memory[1], 7, kTaskBytes}};
  Forecast forecast;
  forecast.announce(2, loops);
  EXPECT_EQ(forecast.share(1, 1).begin, reinterpret_cast<uintptr_t>(&memory[1]) + 3 * kTaskBytes);
  EXPECT_EQ(forecast.share(1, 1).bytes, 4 * kTaskBytes);
  EXPECT_EQ(forecast.share(1, 2).bytes, 0);
  EXPECT_EQ(forecast.share(2, 1).bytes, 0);

  const auto calls_left = [](Prefetcher prefetcher) {
    int calls = 0;
    while (prefetcher.advance()) ++calls;
    return calls;
  };
  Prefetcher prefetcher;
  prefetcher.follow(forecast, 1);
  const int all = calls_left(prefetcher);
  ASSERT_GT(all, 0);
  // The first share is a third of the bytes, so this wait ends halfway through the second.
  for (int call = 0; call < all * 2 / 3; ++call) prefetcher.advance();
  forecast.announce(2, std::span(loops).subspan(1));
  prefetcher.follow(forecast, 1);
  EXPECT_EQ(calls_left(prefetcher), all / 3);
}

TEST(Parallel, RunsOnBorrowedThreadsHoweverManyCome) {
  static int lent = 0;
  static int regions = 0;
  const LoopScope scope({.borrowed = [](void (*function)(void*), void* data, unsigned, unsigned) {
    ++regions;
    std::vector<std::jthread> team(lent);
    for (std::jthread& member : team) member = std::jthread(function, data);
  }});
  regions = 0;
  for (lent = 1; lent <= 5; ++lent) expect_each_task_once(3, 500);
  EXPECT_EQ(regions, 5);
}

TEST(ParallelFork, AChildGetsThreadsOfItsOwn) {
  gather(3);
  const pid_t child = fork();
  ASSERT_GE(child, 0);
  if (child == 0) {
    alarm(60);  // Ends a hang.
    const LoopScope scope(
        {.borrowed = [](void (*)(void*), void*, unsigned, unsigned) { _exit(1); }});
    gather(3);
    _exit(0);
  }
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
}

}  // namespace
}  // namespace trine::test
