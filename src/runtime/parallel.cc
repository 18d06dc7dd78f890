#include "runtime/parallel.h"

#include <omp.h>
#include <pthread.h>

#include <algorithm>
#include <exception>

namespace trine {
namespace {

// libgomp's threads do not survive a fork, and a child that waits for them hangs.
bool forked = false;
[[maybe_unused]] const int kForkHandler = pthread_atfork(nullptr, nullptr, [] { forked = true; });

bool runs_serially(int threads, int64_t count) { return forked || threads <= 1 || count <= 1; }

}  // namespace

int default_threads() { return omp_get_max_threads(); }

int threads_for(int threads, int64_t operations) {
  // All or one: libgomp stops and restarts threads whenever the size of its team changes.
  constexpr int64_t kWorthWaking = 1 << 16;
  return operations < kWorthWaking ? 1 : threads;
}

void parallel_for(int threads, int64_t count, TaskRef body) {
  if (runs_serially(threads, count)) {
    for (int64_t task = 0; task < count; ++task) body(task, 0);
    return;
  }
  // Runs of neighbouring tasks keep a thread's reads sequential.
  const int64_t run = std::max<int64_t>(1, count / (int64_t{threads} * 16));
  std::exception_ptr error;
  int64_t failed_task = count;
#pragma omp parallel for num_threads(threads) schedule(dynamic, run)
  for (int64_t task = 0; task < count; ++task) {
    try {
      body(task, omp_get_thread_num());
    } catch (...) {
#pragma omp critical(trine_task_error)
      if (task < failed_task) {
        failed_task = task;
        error = std::current_exception();
      }
    }
  }
  if (error) std::rethrow_exception(error);
}

}  // namespace trine
