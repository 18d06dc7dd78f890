#include "runtime/prefetcher.h"

#include <unistd.h>

#include <algorithm>

namespace trine {
namespace {

constexpr auto kRelaxed = std::memory_order_relaxed;

// What a thread prefetches must still be in its L2 cache when it is read. Not every system knows
// that cache's size.
int64_t most_bytes() {
  static const int64_t kBytes = std::max<int64_t>(sysconf(_SC_LEVEL2_CACHE_SIZE) / 2, 256 << 10);
  return kBytes;
}

}  // namespace

void Forecast::announce(int threads, std::span<const Upcoming> loops) {
  // A store would take the cache line from every reader, so one that changes nothing is left out.
  const auto set = [](auto& field, auto value) {
    if (field.load(kRelaxed) != value) field.store(value, kRelaxed);
  };
  set(threads_, threads);
  for (size_t index = 0; index < loops_.size(); ++index) {
    const Upcoming loop = index < loops.size() ? loops[index] : Upcoming{};
    set(loops_[index].data, reinterpret_cast<uintptr_t>(loop.data));
    set(loops_[index].tasks, loop.tasks);
    set(loops_[index].task_bytes, loop.task_bytes);
  }
}

Forecast::Share Forecast::share(int loop, int thread) const {
  const int64_t tasks = loops_[loop].tasks.load(kRelaxed);
  if (tasks == 0) return {};
  const SharedLoop::Division division(threads_.load(kRelaxed), tasks);
  if (thread >= division.sharers) return {};
  const int64_t task_bytes = loops_[loop].task_bytes.load(kRelaxed);
  const auto start_of = [&](int sharer) {
    return std::min(division.first_piece(sharer) * division.piece_tasks, tasks) * task_bytes;
  };
  return {loops_[loop].data.load(kRelaxed) + start_of(thread),
          start_of(thread + 1) - start_of(thread)};
}

void Prefetcher::follow(const Forecast& forecast, int thread) {
  const std::array<Run, kLoopsAhead> earlier = runs_;
  int64_t room = most_bytes();
  for (int loop = 0; loop < kLoopsAhead; ++loop) {
    Forecast::Share share = forecast.share(loop, thread);
    share.bytes = std::min(share.bytes, room);
    room -= share.bytes;
    const auto same =
        std::ranges::find(earlier, share.begin, [](const Run& run) { return run.share.begin; });
    runs_[loop] = {share, same != earlier.end() ? same->done : 0};
  }
}

// The hardware's prefetcher follows one stream in each page, and a core reads fastest with many of
// them. So this goes through a window of pages side by side.
bool Prefetcher::advance() {
  constexpr int64_t kLine = 64;
  constexpr int64_t kPage = 4096;
  constexpr int64_t kStreams = 16;
  constexpr int64_t kWindow = kStreams * kPage;
  for (auto& [share, done] : runs_) {
    const int64_t first = done / kWindow * kWindow + done % kWindow / kStreams;
    if (first >= share.bytes) continue;
    const int64_t end = std::min(share.bytes, first + kWindow);
    for (int64_t at = first; at < end; at += kPage) {
      // NOLINTNEXTLINE(*-int-to-ptr)
      __builtin_prefetch(reinterpret_cast<const void*>(share.begin + at), 0, 2);
    }
    done += kStreams * kLine;
    return true;
  }
  return false;
}

}  // namespace trine
