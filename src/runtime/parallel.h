// Host threads. This is the only user of OpenMP.
#pragma once

#include <cstdint>

namespace trine {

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

int default_threads();

// How many of `threads` are worth waking for this many simple operations.
int threads_for(int threads, int64_t operations);

// Runs tasks [0, count), handing them out in order to threads numbered below `threads`.
// If tasks throw, the first one's exception is rethrown once all have ended.
void parallel_for(int threads, int64_t count, TaskRef body);

}  // namespace trine
