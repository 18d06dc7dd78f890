#include "runtime/host_cores.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <set>
#include <sstream>

#include "core/arithmetic.h"
#include "runtime/system_files.h"

namespace trine {

std::vector<int> allowed_cpus() {
  constexpr int kMostCpus = 8192;  // Linux's own limit, which is more than one cpu_set_t holds.
  std::array<cpu_set_t, kMostCpus / CPU_SETSIZE> mask{};
  sched_getaffinity(getpid(), sizeof(mask), mask.data());
  std::vector<int> cpus;
  for (int cpu = 0; cpu < kMostCpus; ++cpu) {
    if (CPU_ISSET_S(cpu, sizeof(mask), mask.data())) cpus.push_back(cpu);
  }
  return cpus;
}

int usable_cores(const std::vector<int>& cpus, const char* root) {
  using Path = std::filesystem::path;
  // A core is known by the first of its logical CPUs.
  std::set<int64_t> cores;
  for (const int cpu : cpus) {
    const Path folder = Path(root) / "sys/devices/system/cpu" / ("cpu" + std::to_string(cpu));
    cores.insert(number_after(folder / "topology/thread_siblings_list").value_or(cpu));
  }
  int64_t count = std::ssize(cores);
  for (const Path& group : cgroup_folders(root, "cpu")) {
    // Version 1 has a file for each number, and version 2 one for both. No limit is -1 or "max".
    int64_t quota = number_after(group / "cpu.cfs_quota_us").value_or(0);
    int64_t period = number_after(group / "cpu.cfs_period_us").value_or(0);
    if (quota == 0) std::istringstream(text_after(group / "cpu.max")) >> quota >> period;
    if (quota > 0 && period > 0) count = std::min(count, ceil_div(quota, period));
  }
  return static_cast<int>(std::max<int64_t>(count, 1));
}

}  // namespace trine
