// Hopper's mbarriers, the TMA loads that complete on them, and named barriers. Every shared memory
// address here is a 32-bit one, as shared_address returns it.
#pragma once

#include <cstdint>

namespace trine::cuda::ptx {

__device__ inline void init_barrier(uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

// TMA and wgmma reach shared memory through the async proxy. This fence makes the thread's ordinary
// writes, including newly initialised mbarriers, visible to them.
__device__ inline void publish_shared() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

__device__ inline void arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Arrives, and makes the current phase also wait until TMA has delivered `bytes` more bytes.
__device__ inline void arrive_expecting(uint32_t barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

// Returns once the latest phase of this parity has completed. On a new mbarrier, a wait for parity
// 1 returns at once.
__device__ inline void wait_barrier(uint32_t barrier, int parity) {
  asm volatile(
      "{ .reg .pred ended; again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;"
      "@!ended bra again; }" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

// A TMA load of one box, which is CUDA's word for the tile that a tensor map moves in one copy.
// This form is for a 3-D map. Elements that are out of bounds arrive as zeros, and still count
// towards the bytes that the mbarrier expects.
__device__ inline void copy_box(uint32_t to, const void* map, int column, int row, int plane,
                                uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%2, %3, %4}], [%5];" ::"r"(to),
      "l"(map), "r"(column), "r"(row), "r"(plane), "r"(barrier)
      : "memory");
}

// The same for a 4-D map. `corner` has the coordinates of the box, innermost first.
__device__ inline void copy_box(uint32_t to, const void* map, int4 corner, uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(to),
      "l"(map), "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(corner.w), "r"(barrier)
      : "memory");
}

__device__ inline void prefetch_map(const void* map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory");
}

// A named barrier: like __syncthreads, but for only some of a block's warps. __syncthreads itself
// uses barrier 0.
__device__ inline void sync_threads(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// The two halves of a barrier for all the threads of a cluster that have not exited. It makes what
// they wrote to shared memory before it visible to each other.
__device__ inline void arrive_in_cluster() { asm volatile("barrier.cluster.arrive;" ::: "memory"); }
__device__ inline void wait_in_cluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }
// This arrival publishes nothing, and so needs no fence.
__device__ inline void arrive_in_cluster_relaxed() {
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}

// Reads the shared memory of another block of the cluster, at the same address as in this block's.
__device__ inline uint4 load_from_block(int rank, uint32_t address) {
  uint4 value;
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  asm volatile("ld.shared::cluster.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "r"(address));
  return value;
}

// Arrives at a named barrier without waiting for it.
__device__ inline void signal_threads(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

}  // namespace trine::cuda::ptx
