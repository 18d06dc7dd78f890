#include "runtime/parallel.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstdlib>
#include <utility>
#include <vector>

#include "runtime/host_cores.h"
#include "runtime/shared_loop.h"
#include "runtime/thread_team.h"

namespace trine {
namespace {

// Teams belong to the process, so contexts that take turns share one set of threads, while callers
// that overlap get a team each. They are never destroyed, because a thread may still be in a loop
// at exit.
struct ListedTeam {
  ThreadTeam team;
  ListedTeam* next = nullptr;
  std::atomic<bool> is_taken = true;
};

std::atomic<ListedTeam*> teams = nullptr;
thread_local LoopOptions loop_options;

// No thread survives a fork. The child starts new teams, and must not wait for OpenMP's threads.
bool forked = false;
[[maybe_unused]] const int kForkHandler = pthread_atfork(nullptr, nullptr, [] {
  teams = nullptr;
  forked = true;
});

class Lease {
 public:
  explicit Lease(int threads) {
    for (held_ = teams; held_ != nullptr; held_ = held_->next) {
      if (held_->team.capacity() >= threads && !held_->is_taken.exchange(true)) return;
    }
    const auto capacity = static_cast<int>(std::bit_ceil(static_cast<unsigned>(threads)));
    held_ = new ListedTeam{.team = ThreadTeam(capacity), .next = teams};
    while (!teams.compare_exchange_weak(held_->next, held_)) {
    }
  }
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;
  ~Lease() { held_->is_taken.store(false, std::memory_order_release); }

  ThreadTeam& team() const { return held_->team; }

 private:
  ListedTeam* held_;
};

void run_borrowed(OpenMpRegion region, int threads, int64_t count, const TaskRef& body) {
  struct Shared {
    SharedLoop loop;
    std::vector<std::atomic<bool>> is_seated;
    int sharers = 0;
  } shared{SharedLoop(threads), std::vector<std::atomic<bool>>(threads)};
  shared.sharers = shared.loop.start(threads, count, body);
  const auto join = [](void* data) {
    auto& [loop, is_seated, sharers] = *static_cast<Shared*>(data);
    // A thread returns to the share that it had last, whose data its cache may still hold.
    thread_local int seat = 0;
    for (int tries = 0; tries < sharers; ++tries, ++seat) {
      seat %= sharers;
      if (!is_seated[seat].exchange(true)) {
        loop.work(seat, /*yields=*/false);
        return;
      }
    }
  };
  // The team keeps its owner's size, because OpenMP restarts threads whenever that changes.
  region(join, &shared, /*threads=*/0, /*flags=*/0);
  shared.loop.rethrow();
}

}  // namespace

int default_threads() {
  static const int kThreads = [] {
    // The variable may list a count for each level of nesting, of which the first is ours.
    const char* text = std::getenv("OMP_NUM_THREADS");
    const int64_t given = text != nullptr ? std::strtoll(text, nullptr, 10) : 0;
    return static_cast<int>(
        std::min<int64_t>(given > 0 ? given : usable_cores(allowed_cpus()), kMaxThreads));
  }();
  return kThreads;
}

int threads_for(int threads, int64_t operations) {
  constexpr int64_t kWorthWaking = 1 << 16;
  return operations < kWorthWaking ? 1 : threads;
}

void parallel_for(int threads, int64_t count, TaskRef body) {
  threads = std::min(threads, loop_options.most_threads);
  if (threads <= 1 || count <= 1 || SharedLoop::is_in_task()) {
    for (int64_t task = 0; task < count; ++task) body(task, 0);
  } else if (loop_options.borrowed != nullptr && !forked) {
    run_borrowed(loop_options.borrowed, threads, count, body);
  } else {
    Lease(threads).team().run(threads, count, body, loop_options.upcoming);
  }
}

LoopScope::LoopScope(const LoopOptions& options) : outer_(std::exchange(loop_options, options)) {}
LoopScope::~LoopScope() { loop_options = outer_; }

}  // namespace trine
