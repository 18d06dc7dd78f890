// Programmatic dependent launch: overlapping a kernel's start with the end of the one before it.
// Before Hopper both do nothing.
#pragma once

namespace trine::cuda::ptx {

// Returns once the previous kernel has ended and its writes are visible. Loads of what it wrote
// must be plain ones: the compiler may move a read-only load above this.
__device__ inline void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The next kernel may start once every block has come here.
__device__ inline void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace trine::cuda::ptx
