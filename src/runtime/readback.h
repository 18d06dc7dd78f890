#pragma once

#include <cstddef>

namespace trine {

// Host memory for a copy from a device that the host need not wait for at once.
class Readback {
 public:
  Readback() = default;
  Readback(const Readback&) = delete;
  Readback& operator=(const Readback&) = delete;
  virtual ~Readback() = default;

  // In order with the ops.
  virtual void start(const void* from, size_t bytes) = 0;
  // Waits for that copy, but not for later ops.
  virtual const void* finish() = 0;
};

}  // namespace trine
