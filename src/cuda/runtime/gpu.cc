#include "cuda/runtime/gpu.h"

#include <cuda.h>

#include <algorithm>
#include <cstdlib>
#include <map>
#include <mutex>
#include <string_view>
#include <utility>

#include "core/arithmetic.h"
#include "core/fail.h"
#include "cuda/runtime/library.h"
#include "runtime/devices.h"
#include "runtime/host_memory.h"

namespace trine::cuda {
namespace {

Target lowered_by_environment(Target best) {
  const char* variable = std::getenv("TRINE_CUDA_TARGET");
  const std::string_view forced = variable != nullptr ? variable : "";
  if (forced.empty()) return best;
  std::string names;
  for (const Target target : {Target::kSm90, Target::kSm80, Target::kGeneral}) {
    if (target > best) continue;
    if (forced == target_name(target)) return target;
    names += concat(names.empty() ? "" : ", ", target_name(target));
  }
  fail("TRINE_CUDA_TARGET must be one that this GPU runs (", names, "), got '", forced, "'");
}

// Describes an error and clears it, so that later CUDA calls do not report it again.
std::string take_error(cudaError_t status) {
  cudaGetLastError();
  const bool may_be_fork = status == cudaErrorInitializationError;
  return concat(cudaGetErrorString(status),
                may_be_fork ? "; a process forked after CUDA started cannot use it" : "");
}

// The runtime gives up on an old driver before it looks for GPUs, so then the driver is asked.
bool means_no_gpu(cudaError_t listed) {
  if (listed != cudaErrorInsufficientDriver) return listed == cudaErrorNoDevice;
  try {
    return SharedLibrary::of_driver().find<decltype(cuInit)>("cuInit")(0) == CUDA_ERROR_NO_DEVICE;
  } catch (const Error&) {
    return false;  // There is no driver to ask.
  }
}

int attribute_of(int device, cudaDeviceAttr attribute) {
  int value = 0;
  check_cuda(cudaDeviceGetAttribute(&value, attribute, device), "reading the device's properties");
  return value;
}

// The limit on dynamic shared memory is an attribute of the kernel, not of a launch. It is only
// ever raised, because otherwise one thread could lower it just before another thread's launch.
void allow_shared_bytes(const void* kernel, int bytes) {
  int device = 0;
  check_cuda(cudaGetDevice(&device), "finding the current device");
  static std::mutex mutex;
  static std::map<std::pair<int, const void*>, int> limits;
  const std::scoped_lock lock(mutex);
  int& limit = limits[{device, kernel}];
  bytes = std::max(bytes, limit);
  check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
             "asking for shared memory");
  limit = bytes;
}

}  // namespace

void check_cuda(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  fail<Error::Kind::kDevice>("CUDA failed while ", doing, ": ", take_error(status));
}

DeviceGuard::DeviceGuard(int device) {
  check_cuda(cudaGetDevice(&previous_), "finding the current device");
  switched_ = device != previous_;
  if (switched_) check_cuda(cudaSetDevice(device), "selecting a device");
}

DeviceGuard::~DeviceGuard() {
  if (switched_) cudaSetDevice(previous_);
}

const char* target_name(Target target) {
  switch (target) {
    case Target::kGeneral: return "general";
    case Target::kSm80: return "sm80";
    case Target::kSm90: return "sm90";
  }
  return "";
}

GpuSurvey survey_gpus() {
  GpuSurvey survey{.built_version = CUDART_VERSION};
  int count = 0;
  const cudaError_t listed = cudaGetDeviceCount(&count);
  cudaDriverGetVersion(&survey.driver_version);
  if (listed != cudaSuccess) {
    const std::string error = take_error(listed);
    if (!means_no_gpu(listed)) survey.error = error;
    return survey;
  }
  for (int device = 0; device < count; ++device) {
    cudaDeviceProp properties{};
    const cudaError_t status = cudaGetDeviceProperties(&properties, device);
    survey.gpus.push_back({properties.name, properties.major, properties.minor,
                           status == cudaSuccess ? "" : take_error(status)});
  }
  return survey;
}

DeviceInfo inspect_device(int device) {
  const GpuSurvey survey = survey_gpus();
  require_usable(survey, device);
  const DeviceGuard guard(device);
  const Target best = runs_sm90_code() ? Target::kSm90 : Target::kSm80;
  DeviceFacts facts{attribute_of(device, cudaDevAttrMultiProcessorCount),
                    lowered_by_environment(best)};
  // A lowered target stands for the smallest card that has it.
  if (facts.target == best) {
    facts.shared_bytes = attribute_of(device, cudaDevAttrMaxSharedMemoryPerBlockOptin);
  }
  return {survey.gpus[device].name, facts};
}

std::shared_ptr<std::byte> allocate_on(int device, size_t bytes) {
  const OutsideCapture outside;
  void* memory = nullptr;
  const cudaError_t status = cudaMalloc(&memory, bytes);
  if (status == cudaErrorMemoryAllocation) {
    cudaGetLastError();
    size_t available = 0;
    size_t total = 0;
    cudaMemGetInfo(&available, &total);
    fail<Error::Kind::kMemory>("cannot allocate ", bytes, " bytes on cuda:", device, ", which has ",
                               available, " of ", total, " free");
  }
  check_cuda(status, "allocating memory");
  return {static_cast<std::byte*>(memory), released_by(cudaFree)};
}

size_t free_bytes_on(int device) {
  GpuMemory memory{.integrated = attribute_of(device, cudaDevAttrIntegrated) != 0};
  check_cuda(cudaMemGetInfo(&memory.free, &memory.total), "measuring free memory");
  return allocatable_bytes(memory, free_host_memory());
}

std::shared_ptr<CUstream_st> make_stream() {
  cudaStream_t stream = nullptr;
  check_cuda(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "making a stream");
  return {stream, released_by(cudaStreamDestroy)};
}

std::shared_ptr<void> allocate_pinned(size_t bytes) {
  const OutsideCapture outside;
  void* memory = nullptr;
  check_cuda(cudaMallocHost(&memory, bytes), "pinning host memory");
  return {memory, released_by(cudaFreeHost)};
}

bool can_be_resident(int device, const void* kernel, const Grid& grid) {
  constexpr const char* kDoing = "asking whether a kernel fits";
  allow_shared_bytes(kernel, grid.shared_bytes);
  int cooperates = 0;
  check_cuda(cudaDeviceGetAttribute(&cooperates, cudaDevAttrCooperativeLaunch, device), kDoing);
  int blocks = 0;
  check_cuda(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kernel, grid.threads,
                                                           grid.shared_bytes),
             kDoing);
  return cooperates != 0 && blocks > 0;
}

void launch_erased(const Gpu& gpu, const void* kernel, const Grid& grid, const void* arguments) {
  constexpr int kSharedWithoutAsking = 32 << 10;  // 48 KB, less room for static arrays.
  if (grid.shared_bytes > kSharedWithoutAsking) allow_shared_bytes(kernel, grid.shared_bytes);
  // With PDL two kernels overlap, but they can share an SM only if they use the same carveout
  // between shared memory and L1. That matters for a grid of one wave, so it always asks for the
  // most shared memory. A larger grid gains more from L1, and keeps the default.
  if (gpu.starts_early(grid)) {
    const bool small =
        int64_t{grid.blocks.x} * grid.blocks.y * grid.blocks.z <= gpu.facts.multiprocessors;
    check_cuda(
        cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                             small ? cudaSharedmemCarveoutMaxShared : cudaSharedmemCarveoutDefault),
        "asking for shared memory");
  }
  void* pointer = const_cast<void*>(arguments);
  cudaLaunchAttribute attributes[3] = {};
  unsigned count = 0;
  if (gpu.starts_early(grid)) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (grid.cluster_blocks > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {grid.cluster_blocks, 1, 1};
  }
  if (grid.cooperative) {
    attributes[count].id = cudaLaunchAttributeCooperative;
    attributes[count++].val.cooperative = 1;
  }
  const cudaLaunchConfig_t config{.gridDim = grid.blocks,
                                  .blockDim = dim3(grid.threads),
                                  .dynamicSmemBytes = static_cast<size_t>(grid.shared_bytes),
                                  .stream = gpu.stream,
                                  .attrs = attributes,
                                  .numAttrs = count};
  check_cuda(cudaLaunchKernelExC(&config, kernel, &pointer), "launching a kernel");
}

unsigned blocks_for(int64_t items, int items_per_block) {
  constexpr int64_t kPlenty = 1 << 20;
  return static_cast<unsigned>(std::min(ceil_div(items, items_per_block), kPlenty));
}

dim3 blocks_for_rows(int64_t rows, int64_t columns, int columns_per_block, unsigned among_many) {
  constexpr unsigned kMany = 1024;
  return {blocks_for(rows, 1),
          std::min(blocks_for(columns, columns_per_block), rows < kMany ? kMany : among_many)};
}

}  // namespace trine::cuda
