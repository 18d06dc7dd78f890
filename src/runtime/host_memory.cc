#include "runtime/host_memory.h"

#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <optional>
#include <sstream>
#include <string>

namespace trine {
namespace {

using Path = std::filesystem::path;

// Returns the rest of the first line that starts with `key`, or an empty string if there is none.
std::string text_after(const Path& path, const std::string& key) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    if (line.starts_with(key)) return line.substr(key.size());
  }
  return {};
}

std::optional<size_t> number_after(const Path& path, const std::string& key) {
  size_t number = 0;
  if (std::istringstream(text_after(path, key)) >> number) return number;
  return std::nullopt;
}

}  // namespace

size_t free_host_memory() {
  const auto kibibytes = number_after("/proc/meminfo", "MemAvailable:");
  size_t bytes = kibibytes ? *kibibytes * 1024 : sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  const auto keep_within = [&](std::optional<size_t> limit, std::optional<size_t> used) {
    if (limit) bytes = std::min(bytes, *limit - std::min(*limit, used.value_or(0)));
  };

  // cgroup v1 reports one limit that accounts for all ancestors. In v2 each ancestor has its own
  // limit, so the loop walks up to the root.
  const Path root = "/sys/fs/cgroup";
  const Path summary = root / "memory/memory.stat";
  keep_within(number_after(summary, "hierarchical_memory_limit "),
              number_after(summary, "total_rss "));
  for (Path group = text_after("/proc/self/cgroup", "0::/");; group = group.parent_path()) {
    keep_within(number_after(root / group / "memory.max", ""),
                number_after(root / group / "memory.stat", "anon "));
    if (!group.has_relative_path()) return bytes;
  }
}

}  // namespace trine
