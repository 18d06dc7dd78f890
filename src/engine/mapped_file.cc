#include "engine/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "core/fail.h"

namespace trine {

MappedFile::MappedFile(const std::filesystem::path& path) {
  std::error_code error;
  size_ = std::filesystem::file_size(path, error);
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

}  // namespace trine
