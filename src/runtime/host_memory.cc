#include "runtime/host_memory.h"

#include <unistd.h>

#include <algorithm>

#include "runtime/system_files.h"

namespace trine {

size_t free_host_memory(const char* root) {
  using Path = std::filesystem::path;
  const auto kibibytes = number_after(Path(root) / "proc/meminfo", "MemAvailable:");
  int64_t bytes = kibibytes ? *kibibytes * 1024 : sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  const auto keep_within = [&](std::optional<int64_t> limit, std::optional<int64_t> used) {
    if (limit) bytes = std::min(bytes, *limit - std::min(*limit, used.value_or(0)));
  };
  for (const Path& group : cgroup_folders(root, "memory")) {
    const Path summary = group / "memory.stat";
    keep_within(number_after(group / "memory.max"), number_after(summary, "anon "));
    // Version 1.
    keep_within(number_after(summary, "hierarchical_memory_limit "),
                number_after(summary, "total_rss "));
  }
  return bytes;
}

}  // namespace trine
