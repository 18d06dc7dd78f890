#pragma once

#include <thread>
#include <vector>

namespace trine {

// The logical CPUs that the process may use. They are those of its main thread's affinity mask, and
// of OpenMP's places if OpenMP has narrowed that mask to the first of them.
std::vector<int> allowed_cpus();

// Lets a new thread run on all of them. It has only the CPUs of the thread that started it, which
// may be pinned to one core.
void allow_cpus(std::thread& thread);

// How many threads are worth running on these logical CPUs: one for each physical core, because
// two threads of a core share its vector units, and no more than the cgroups' CPU quota keeps busy.
// `root` is the folder that holds proc and sys.
int usable_cores(const std::vector<int>& cpus, const char* root = "/");

}  // namespace trine
