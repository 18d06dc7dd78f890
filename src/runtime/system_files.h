// Reads the small text files of /proc and /sys. Tests pass another folder as the `root`.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace trine {

// Returns the rest of the first line that starts with `key`, or an empty string if there is none.
std::string text_after(const std::filesystem::path& file, const std::string& key = {});
// The number at the start of that text. A negative one means "no limit", and is left out too.
std::optional<int64_t> number_after(const std::filesystem::path& file, const std::string& key = {});

// The folders of this process's control groups and of all their ancestors, any of which may hold a
// limit: those of version 2, and those of one `controller` in version 1. Some may not exist, since
// a container sees its own group as the top one.
std::vector<std::filesystem::path> cgroup_folders(const std::filesystem::path& root,
                                                  const std::string& controller);

}  // namespace trine
