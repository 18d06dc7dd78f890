// Compiling CUDA C++ at run time with NVRTC, and launching the result.
#pragma once

#include <string>

#include "cuda/runtime/gpu.h"

namespace trine::cuda {

// Returns the path of NVRTC. Throws unless it loads and can compile a kernel.
std::string working_compiler_path();

// Returns the kernel named `entry` in `source`, which is compiled only if it is neither loaded
// already nor in the disk cache. It stays loaded for the life of the process. `device` must be the
// current device.
void* load_function(int device, const std::string& source, const char* entry);

// Launches a kernel from load_function, which must take exactly one parameter.
void launch_function(const Gpu& gpu, void* function, const Grid& grid, void* parameter);

}  // namespace trine::cuda
