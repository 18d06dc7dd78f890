// Stands in for the thread pool, so that an input always takes the same path.
#include "runtime/parallel.h"

namespace trine {

int default_threads() { return 1; }

void parallel_for(int /*threads*/, int64_t count, TaskRef body) {
  for (int64_t task = 0; task < count; ++task) body(task, 0);
}

}  // namespace trine
