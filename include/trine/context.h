#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>

#include "trine/error.h"
#include "trine/export.h"
#include "trine/tensor.h"

namespace trine {

namespace detail {
class Backend;
}

// A workspace that the caller lends to one call, on the op's device. It need not be initialised or
// aligned. Each op that takes one has a query for its size, such as attention_scratch.
using Scratch = std::span<std::byte>;

struct ContextOptions {
  // The number of CPU threads, or 0 for OMP_NUM_THREADS or else one for each usable core.
  int threads = 0;
  // The cudaStream_t that ops are queued on, or null for the default stream.
  void* stream = nullptr;
};

// Where ops run: a device, with its CUDA stream or its number of CPU threads. Make one context for
// each stream. Host threads may share a context.
//
// A GPU context owns counters in device memory that its kernels use one launch after another. CUDA
// graphs that were captured with the same context therefore must not replay at the same time.
//
// The constructor picks the best kernels for the hardware, unless the environment variable
// TRINE_CPU_TARGET or TRINE_CUDA_TARGET names others.
class TRINE_API Context {
 public:
  explicit Context(Device device = {}, const ContextOptions& options = {});
  Context(Context&& other) noexcept;
  Context& operator=(Context&& other) noexcept;
  ~Context();

  Device device() const;
  // A human-readable description of the hardware and of the kernels chosen for it.
  std::string description() const;
  // Waits for the device, and throws if a kernel has met an out-of-range index since the last
  // check. This is how GPU ops report such indices, because the host never reads them. CPU ops
  // throw at once.
  void check() const;

 private:
  friend class detail::Backend;
  std::unique_ptr<detail::Backend> backend_;
};

// The number of usable NVIDIA GPUs. It is 0 without a driver, or in a build without CUDA.
TRINE_API int cuda_device_count();

}  // namespace trine
