#include "runtime/system_files.h"

#include <fstream>
#include <sstream>

namespace trine {

using Path = std::filesystem::path;

std::string text_after(const Path& file, const std::string& key) {
  std::ifstream lines(file);
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with(key)) return line.substr(key.size());
  }
  return {};
}

std::optional<int64_t> number_after(const Path& file, const std::string& key) {
  int64_t number = 0;
  if (std::istringstream(text_after(file, key)) >> number && number >= 0) return number;
  return std::nullopt;
}

std::vector<Path> cgroup_folders(const Path& root, const std::string& controller) {
  std::vector<Path> folders;
  std::ifstream lines(root / "proc/self/cgroup");
  // A line is "id:controllers:path". Version 2 lists no controllers.
  for (std::string id, names, path; std::getline(lines, id, ':') &&
                                    std::getline(lines, names, ':') && std::getline(lines, path);) {
    const bool has_controller = ("," + names + ",").find("," + controller + ",") != names.npos;
    if (!names.empty() && !has_controller) continue;
    folders.push_back(root / "sys/fs/cgroup" / (has_controller ? controller : ""));
    for (const Path& part : Path(path).relative_path()) folders.push_back(folders.back() / part);
  }
  return folders;
}

}  // namespace trine
