// A file is named after a hash of its key. It holds the key itself, a checksum of the binary, and
// the binary.
#include "cuda/runtime/disk_cache.h"

#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iomanip>
#include <random>
#include <sstream>
#include <string_view>

#include "core/fail.h"

namespace trine::cuda {
namespace {

namespace fs = std::filesystem;

constexpr int kHashDigits = 16;

// FNV-1a, which unlike std::hash is the same in every build.
std::string hash_of(std::string_view bytes) {
  uint64_t hash = 0xCBF29CE484222325U;
  for (const char byte : bytes) hash = (hash ^ static_cast<uint8_t>(byte)) * 0x100000001B3U;
  return concat(std::hex, std::setfill('0'), std::setw(kHashDigits), hash);
}

// Returns an empty path if the user has no cache folder.
fs::path path_for(const std::string& key) {
  const auto variable = [](const char* name) {
    const char* value = std::getenv(name);
    return fs::path(value != nullptr ? value : "");
  };
  fs::path folder = variable("XDG_CACHE_HOME");
  if (!folder.is_absolute()) folder = variable("HOME") / ".cache";
  return folder.is_absolute() ? folder / "trine" / (hash_of(key) + ".kernel") : fs::path();
}

}  // namespace

std::optional<std::string> read_cached(const std::string& key) {
  std::ostringstream whole;
  whole << std::ifstream(path_for(key), std::ios::binary).rdbuf();
  const std::string contents = whole.str();
  if (!contents.starts_with(key) || contents.size() <= key.size() + kHashDigits) return {};
  std::string binary = contents.substr(key.size() + kHashDigits);
  if (contents.compare(key.size(), kHashDigits, hash_of(binary)) != 0) return {};
  return binary;
}

void write_cached(const std::string& key, const std::string& binary) {
  const fs::path path = path_for(key);
  if (path.empty()) return;
  std::error_code error;
  fs::create_directories(path.parent_path(), error);
  // Write a temporary file and rename it, so that no other process ever reads half a file.
  const fs::path draft = concat(path.string(), ".", std::random_device()());
  std::ofstream file(draft, std::ios::binary);
  file << key << hash_of(binary) << binary;
  file.close();
  if (file) fs::rename(draft, path, error);
  fs::remove(draft, error);
}

}  // namespace trine::cuda
