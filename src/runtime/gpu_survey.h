// What NVIDIA's driver says of a machine, and what follows from it for the choice of a device. The
// facts are plain data, so that the decisions can be tested without a GPU.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "trine/tensor.h"

namespace trine {

struct GpuSurvey {
  struct Gpu {
    std::string name;
    int major = 0, minor = 0;  // The compute capability.
    std::string error{};       // Why the driver could not describe it.
  };

  // CUDA versions, as in 12040 for 12.4. They are 0 in a build without CUDA, and with no driver.
  int built_version = 0;
  int driver_version = 0;
  // Why the driver could not list the GPUs. A machine that simply has none is no error.
  std::string error{};
  std::vector<Gpu> gpus{};
};

// Why the survey lists no GPU.
std::string why_no_gpus(const GpuSurvey& survey);

// Throws an error that names the cause unless trine can run on this GPU.
void require_usable(const GpuSurvey& survey, int index);

struct DefaultDevice {
  Device device;
  std::string warning{};  // One line, if the CPU stands in for a GPU that cannot be used.
};

// The first GPU that trine can run on, or else the CPU.
DefaultDevice default_device(const GpuSurvey& survey);

struct GpuMemory {
  size_t free = 0, total = 0;  // As cudaMemGetInfo gives them.
  bool integrated = false;     // Whether it is the host's memory, as on Jetson and DGX Spark.
};

// The bytes that can still be allocated. `host_free` is what free_host_memory gives.
size_t allocatable_bytes(const GpuMemory& memory, size_t host_free);

}  // namespace trine
