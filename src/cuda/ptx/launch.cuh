// Synchronisation among blocks, and between consecutive kernels. Programmatic dependent launch
// (PDL) lets a kernel start while the previous one in its stream is still running. It needs Hopper,
// so on older GPUs the two PDL functions here do nothing.
#pragma once

#include <cstdint>
#include <type_traits>

namespace trine::cuda::ptx {

// Returns once the previous kernel has completed and its writes are visible. The compiler may hoist
// a read-only load (__ldg) above this call, so read that kernel's output with plain loads. In a
// kernel launched with PDL at least one block must call this. Otherwise the kernel could complete
// first, and the next one would then overtake the previous one.
__device__ inline void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The PDL trigger: the next kernel may start once every block has called this.
__device__ inline void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// A kernel's first read of each 64-byte line of its parameters misses the constant cache. This
// takes all those misses together, while the kernel has to wait for the previous one anyway.
template <class Arguments>
__device__ inline void prefetch_arguments(const Arguments& arguments) {
  unsigned sum = 0;
#pragma unroll
  for (int word = 0; word < sizeof(Arguments) / 4; word += 16) {
    sum += reinterpret_cast<const unsigned*>(&arguments)[word];
  }
  // ptxas drops loads whose result is unused, so give the sum a harmless use.
  if (sum == 0x5EED5EEDU) __nanosleep(0);
}

// Bypasses L1, and so reads the current value even while another block is writing it. In a vector,
// only each 32-bit word is read at once.
template <class T>
__device__ inline T load_fresh(const T* from) {
  T value;
  if constexpr (sizeof(T) == 16) {
    asm volatile("ld.relaxed.gpu.global.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
                 : "l"(from)
                 : "memory");
  } else if constexpr (std::is_same_v<T, uint2>) {
    asm volatile("ld.relaxed.gpu.global.v2.b32 {%0, %1}, [%2];"
                 : "=r"(value.x), "=r"(value.y)
                 : "l"(from)
                 : "memory");
  } else if constexpr (sizeof(T) == 8) {
    asm volatile("ld.relaxed.gpu.global.b64 %0, [%1];" : "=l"(value) : "l"(from) : "memory");
  } else {
    asm volatile("ld.relaxed.gpu.global.b32 %0, [%1];" : "=r"(value) : "l"(from) : "memory");
  }
  return value;
}

// Stores one, two or four 32-bit words that another block may be reading with load_fresh.
__device__ inline void store_fresh(void* to, uint32_t word) {
  asm volatile("st.relaxed.gpu.global.b32 [%0], %1;" ::"l"(to), "r"(word) : "memory");
}
__device__ inline void store_fresh(void* to, uint2 words) {
  asm volatile("st.relaxed.gpu.global.v2.b32 [%0], {%1, %2};" ::"l"(to), "r"(words.x), "r"(words.y)
               : "memory");
}
__device__ inline void store_fresh(void* to, uint4 words) {
  asm volatile("st.relaxed.gpu.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(words.x),
               "r"(words.y), "r"(words.z), "r"(words.w)
               : "memory");
}

// The GPU's wall clock.
__device__ inline uint64_t nanoseconds() {
  uint64_t time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

// atomicInc with acquire and release semantics. A __threadfence would cost more, because it is
// sequentially consistent.
__device__ inline unsigned count_up(unsigned* counter, unsigned last) {
  unsigned before;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
               : "=r"(before)
               : "l"(counter), "r"(last)
               : "memory");
  return before;
}

}  // namespace trine::cuda::ptx
