#include "runtime/host_cores.h"

#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <set>
#include <sstream>

#include "core/arithmetic.h"
#include "runtime/system_files.h"

namespace trine {

namespace {

constexpr int kMostCpus = 8192;  // Linux's own limit, which is more than one cpu_set_t holds.
using CpuMask = std::array<cpu_set_t, kMostCpus / CPU_SETSIZE>;

// trine links no OpenMP library, but PyTorch or the program may have loaded one.
template <class Function>
Function* openmp_function(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_DEFAULT, name));
}

CpuMask allowed_mask() {
  CpuMask mask{};
  sched_getaffinity(getpid(), sizeof(mask), mask.data());
  const auto binds = openmp_function<int()>("omp_get_proc_bind");
  const auto places = openmp_function<int()>("omp_get_num_places");
  if (places == nullptr || binds() == 0) return mask;
  for (int place = 0; place < places(); ++place) {
    std::vector<int> cpus(openmp_function<int(int)>("omp_get_place_num_procs")(place));
    openmp_function<void(int, int*)>("omp_get_place_proc_ids")(place, cpus.data());
    for (const int cpu : cpus) CPU_SET_S(cpu, sizeof(mask), mask.data());
  }
  return mask;
}

}  // namespace

std::vector<int> allowed_cpus() {
  const CpuMask mask = allowed_mask();
  std::vector<int> cpus;
  for (int cpu = 0; cpu < kMostCpus; ++cpu) {
    if (CPU_ISSET_S(cpu, sizeof(mask), mask.data())) cpus.push_back(cpu);
  }
  return cpus;
}

void allow_cpus(std::thread& thread) {
  const CpuMask mask = allowed_mask();
  pthread_setaffinity_np(thread.native_handle(), sizeof(mask), mask.data());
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
