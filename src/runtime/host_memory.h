#pragma once

#include <cstddef>

namespace trine {

// The bytes that this process could still keep resident, within both the machine's memory and its
// cgroup limits. The page cache counts as free, because the operating system can reclaim it.
// `root` is the folder that holds proc and sys.
size_t free_host_memory(const char* root = "/");

}  // namespace trine
