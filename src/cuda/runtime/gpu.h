// What a launch needs from its context, and error handling for the CUDA runtime.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "cuda/runtime/facts.h"

namespace trine::cuda {

// A kernel cannot throw, so when it meets a bad index it sets one of these bits in Gpu::errors.
enum BadIndex : unsigned {
  kBadSlot = 1U << 0U,
  kBadPage = 1U << 1U,
  kBadLength = 1U << 2U,
  kBadOffsets = 1U << 3U,
  kBadPacking = 1U << 4U,
  kBadToken = 1U << 5U,
  kBadGroups = 1U << 6U,
  kBadTree = 1U << 7U,
  kBadReadScale = 1U << 8U,
  kBadWriteScale = 1U << 9U,
};

struct Grid {
  dim3 blocks;
  int threads = 0;
  int shared_bytes = 0;
  // Allows programmatic dependent launch (PDL): on Hopper, the kernel may start before the previous
  // one has completed. It must then call ptx::wait_for_previous_kernel before it touches any memory
  // that an earlier kernel may use.
  bool early_start = false;
  unsigned cluster_blocks = 1;  // More than one needs Hopper.
  bool cooperative = false;     // Starts the blocks only when all of them can be resident.
};

struct Gpu {
  // Whether this launch uses PDL.
  bool starts_early(const Grid& grid) const {
    return grid.early_start && facts.target == Target::kSm90;
  }

  DeviceFacts facts;
  cudaStream_t stream = nullptr;
  unsigned* errors = nullptr;
  unsigned* counters = nullptr;  // kCounters of them, which are all 0 between kernels.
};

// Throws unless the call succeeded. `doing` completes "CUDA failed while ...".
void check_cuda(cudaError_t status, const char* doing);

// Makes a device current, and puts the caller's back afterwards.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device);
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;
  ~DeviceGuard();

 private:
  int previous_ = 0;
  bool switched_ = false;
};

// Lets this thread allocate and free while some stream is being captured into a graph.
class OutsideCapture {
 public:
  OutsideCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  OutsideCapture(const OutsideCapture&) = delete;
  OutsideCapture& operator=(const OutsideCapture&) = delete;
  ~OutsideCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

// Makes a deleter that is safe at any time. A garbage collector may call it in the middle of a
// stream capture.
template <class Release>
auto released_by(Release release) {
  return [release](auto* handle) {
    const OutsideCapture outside;
    release(handle);
  };
}

struct DeviceInfo {
  std::string name;
  DeviceFacts facts;
};

// Throws if there is no such GPU or the build does not support it. TRINE_CUDA_TARGET may lower the
// target.
DeviceInfo inspect_device(int device);
// Whether the current device runs the sm_90a code, and not sm_80's PTX compiled by the driver.
bool runs_sm90_code();
const char* target_name(Target target);

// Allocates on the current device, which must be `device`.
std::shared_ptr<std::byte> allocate_on(int device, size_t bytes);

// Allocates host memory that the GPU can reach.
std::shared_ptr<void> allocate_pinned(size_t bytes);

// The bytes that can still be allocated on the current device, which must be `device`.
size_t free_bytes_on(int device);

// Creates a stream on the current device. It does not synchronise with the default stream.
std::shared_ptr<CUstream_st> make_stream();

// Whether the current device, which must be `device`, can launch this grid of one block for each SM
// cooperatively.
bool can_be_resident(int device, const void* kernel, const Grid& grid);

void launch_erased(const Gpu& gpu, const void* kernel, const Grid& grid, const void* arguments);

// Every kernel takes its arguments as one struct.
template <class Arguments>
void launch(const Gpu& gpu, void (*kernel)(Arguments), const Grid& grid,
            const Arguments& arguments) {
  launch_erased(gpu, reinterpret_cast<const void*>(kernel), grid, &arguments);
}

// The number of blocks for a grid-stride loop over `items`.
unsigned blocks_for(int64_t items, int items_per_block);
// The same for a 2-D grid, with rows along x and their columns along y. When there are enough rows
// to fill the GPU by themselves, each gets at most `among_many` blocks.
dim3 blocks_for_rows(int64_t rows, int64_t columns, int columns_per_block, unsigned among_many);

}  // namespace trine::cuda
