#include "io/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <system_error>

#include "core/fail.h"

namespace trine {

bool is_listed(const std::filesystem::path& path) {
  std::error_code ignored;
  return exists(symlink_status(path, ignored));
}

MappedFile::MappedFile(const std::filesystem::path& path, size_t max_bytes) : path_(path) {
  std::error_code error;
  // Opening a pipe or a device could wait for ever.
  if (!is_regular_file(path, error) && !error) {
    fail<Error::Kind::kFile>("cannot read ", path.string(), ": it is not a regular file");
  }
  size_ = file_size(path, error);
  if (!error && size_ > max_bytes) {
    fail(path.string(), ": ", size_, " bytes is past the limit of ", max_bytes);
  }
  if (!error && size_ > 0) {
    const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC);
    void* data =
        descriptor < 0 ? MAP_FAILED : mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, descriptor, 0);
    if (data == MAP_FAILED) {
      error.assign(errno, std::generic_category());
    } else {
      data_.reset(static_cast<char*>(data), [size = size_](char* mapped) { munmap(mapped, size); });
    }
    if (descriptor >= 0) close(descriptor);
  }
  if (error) fail<Error::Kind::kFile>("cannot read ", path.string(), ": ", error.message());
}

void MappedFile::release(std::span<const std::byte> part) const {
  const size_t offset =
      reinterpret_cast<uintptr_t>(part.data()) - reinterpret_cast<uintptr_t>(data_.get());
  if (offset >= size_ || part.size() > size_ - offset) return;
  const size_t first = offset - offset % sysconf(_SC_PAGESIZE);
  // Only advice: where it is refused, the pages stay until the system wants them.
  madvise(const_cast<char*>(data_.get()) + first, offset + part.size() - first, MADV_DONTNEED);
}

void refuse_lfs_pointer(const MappedFile& file) {
  if (file.bytes().starts_with("version https://git-lfs")) {
    fail<Error::Kind::kFile>(file.path().string(),
                             " is a Git LFS pointer; fetch it with git lfs pull");
  }
}

}  // namespace trine
