#include "io/gguf_paths.h"

#include <fnmatch.h>

#include <iomanip>
#include <set>
#include <string>

#include "io/gguf_file.h"
#include "io/shards.h"

namespace trine {
namespace {

namespace fs = std::filesystem;

fs::path first_part(const fs::path& path) { return gguf_part(path, 0).value_or(path); }

std::optional<fs::path> find_in_folder(const fs::path& folder) {
  if (is_listed(folder / "config.json") &&
      (is_listed(folder / kWholeFile) || is_listed(folder / kIndexFile))) {
    return std::nullopt;
  }
  std::set<std::string> models;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; entry != end; entry.increment(error)) {
    const std::string name = first_part(entry->path()).filename();
    if (name.starts_with('.') || !name.ends_with(".gguf")) continue;
    // Errors quote a file's path as it is.
    if (printable(name) != name) {
      fail(folder.string(), ": the name ", printable(name), " is not printable");
    }
    models.insert(name);
  }
  if (models.empty()) return std::nullopt;
  if (models.size() == 1) return folder / *models.begin();
  constexpr size_t kMaxListBytes = 1500;
  std::string list;
  for (const std::string& name : models) {
    list += list.empty() ? "" : ", ";
    if (list.size() > kMaxListBytes) {
      list += "...";
      break;
    }
    list += name;
  }
  fail(folder.string(), " holds ", models.size(), " GGUF models; give the path of one: ", list);
}

}  // namespace

std::optional<fs::path> find_gguf(const fs::path& path) {
  std::error_code ignored;
  if (is_directory(path, ignored)) return find_in_folder(path);
  if (path.extension() == ".gguf") return first_part(path);
  // Some tools keep their files under a hash, with no extension.
  if (is_regular_file(path, ignored) && MappedFile(path).bytes().starts_with(kGgufMagic)) {
    return path;
  }
  return std::nullopt;
}

std::optional<fs::path> gguf_part(const fs::path& path, int64_t index) {
  constexpr const char* kPattern = "*-[0-9][0-9][0-9][0-9][0-9]-of-[0-9][0-9][0-9][0-9][0-9].gguf";
  constexpr int kDigits = 5;
  std::string name = path.string();
  if (fnmatch(kPattern, name.c_str(), 0) != 0) return std::nullopt;
  return name.replace(name.rfind("-of-") - kDigits, kDigits,
                      concat(std::setfill('0'), std::setw(kDigits), index + 1));
}

}  // namespace trine
