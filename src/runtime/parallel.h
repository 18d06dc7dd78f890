// Loops on host threads. thread_team.h explains how the threads share a loop and how they wait.
#pragma once

#include <cstdint>
#include <span>

namespace trine {

inline constexpr int kMaxThreads = 4096;

// A borrowed callable that takes (task, thread).
class TaskRef {
 public:
  template <class Body>
  TaskRef(const Body& body)
      : body_(&body), call_([](const void* erased, int64_t task, int thread) {
          (*static_cast<const Body*>(erased))(task, thread);
        }) {}

  void operator()(int64_t task, int thread) const { call_(body_, task, thread); }

 private:
  const void* body_;
  void (*call_)(const void*, int64_t, int);
};

// OMP_NUM_THREADS, or else the cores that the process may use. It is read once.
int default_threads();

// How many of `threads` are worth waking for this many simple operations.
int threads_for(int threads, int64_t operations);

// Runs tasks [0, count) on threads numbered below `threads`. Each
// thread starts on an equal share of consecutive tasks. A loop within a task runs on one thread.
// If tasks throw, the exception of the lowest one is rethrown once all have ended.
void parallel_for(int threads, int64_t count, TaskRef body);

// The memory that a later loop will stream through: `task_bytes` for each task, side by side.
struct Upcoming {
  const void* data = nullptr;
  int64_t tasks = 0;
  int64_t task_bytes = 0;
};

// Runs function(data) on each thread of an OpenMP team. This is the signature of GOMP_parallel.
using OpenMpRegion = void (*)(void (*function)(void*), void* data, unsigned threads,
                              unsigned flags);

struct LoopOptions {
  // Threads that have run out of tasks prefetch their shares of these, in order.
  std::span<const Upcoming> upcoming{};
  // If set, loops run on another library's OpenMP threads. Those spin for milliseconds after each
  // of its ops, so threads of our own would have to fight them for the cores.
  OpenMpRegion borrowed = nullptr;
  // Limits work that has no context to take a count from, such as packing a model's weights.
  int most_threads = kMaxThreads;
};

// Sets the options of the loops that this thread starts while the object lives.
class LoopScope {
 public:
  explicit LoopScope(const LoopOptions& options);
  LoopScope(const LoopScope&) = delete;
  LoopScope& operator=(const LoopScope&) = delete;
  ~LoopScope();

 private:
  LoopOptions outer_;
};

}  // namespace trine
