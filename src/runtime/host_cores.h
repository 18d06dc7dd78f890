#pragma once

#include <vector>

namespace trine {

// The logical CPUs in the process's affinity mask.
std::vector<int> allowed_cpus();

// How many threads are worth running on these logical CPUs: one for each physical core, because
// two threads of a core share its vector units, and no more than the cgroups' CPU quota keeps busy.
// `root` is the folder that holds proc and sys.
int usable_cores(const std::vector<int>& cpus, const char* root = "/");

}  // namespace trine
