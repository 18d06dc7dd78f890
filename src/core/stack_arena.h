// Memory for the short lists of one call, where malloc would show in a small call's time.
#pragma once

#include <cstddef>
#include <memory_resource>

namespace trine {

// Once its own bytes are used up, it takes more from the heap.
class StackArena : public std::pmr::monotonic_buffer_resource {
 public:
  StackArena() : monotonic_buffer_resource(bytes_, sizeof(bytes_)) {}

 private:
  std::byte bytes_[1024];
};

}  // namespace trine
