#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string_view>

namespace trine {

// Whether its folder has an entry of this name. A broken link counts, so that an optional file
// which has been lost is an error.
bool is_listed(const std::filesystem::path& path);

// A whole regular file, mapped read-only. Copies share the mapping.
class MappedFile {
 public:
  explicit MappedFile(const std::filesystem::path& path, size_t max_bytes = SIZE_MAX);

  const std::filesystem::path& path() const { return path_; }
  std::string_view bytes() const { return {data_.get(), size_}; }
  std::shared_ptr<const void> owner() const { return data_; }

  // Takes these bytes out of the resident set, if they lie in this file. They stay readable.
  void release(std::span<const std::byte> part) const;

 private:
  std::filesystem::path path_;
  std::shared_ptr<const char> data_;
  size_t size_ = 0;
};

// A clone without Git LFS has a few lines of text in place of each large file.
void refuse_lfs_pointer(const MappedFile& file);

}  // namespace trine
