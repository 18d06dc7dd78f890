// The probes of runtime/probe.h. Each launch lasts about a millisecond or more, so that its start
// and its end do not count.
#include <type_traits>

#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/math.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/runtime/gpu.h"
#include "runtime/devices.h"

namespace trine::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kThreadVectors = 4;
constexpr int kBlockVectors = kThreads * kThreadVectors;
constexpr int kPasses = 8;
constexpr int kRounds = 4096;
constexpr int kChains = 8;
constexpr int kWgmmaColumns = 128;

struct Arguments {
  uint4* memory;
  // The XOR or the sum of a thread's results is written if it equals this, so they must be made.
  uint32_t unlikely = 0x9E3779B9;
};

// blockIdx.y counts passes over the memory, each of which is far larger than the caches.
template <bool kCopies>
__global__ void __launch_bounds__(kThreads) move_memory(const Arguments arguments) {
  uint4* first = arguments.memory + int64_t{blockIdx.x} * kBlockVectors + threadIdx.x;
  uint4 vectors[kThreadVectors];
#pragma unroll
  for (int i = 0; i < kThreadVectors; ++i) vectors[i] = first[i * kThreads];
  uint32_t seen = 0;
#pragma unroll
  for (int i = 0; i < kThreadVectors; ++i) {
    if (kCopies) first[int64_t{gridDim.x} * kBlockVectors + i * kThreads] = vectors[i];
    seen ^= vectors[i].x ^ vectors[i].y ^ vectors[i].z ^ vectors[i].w;
  }
  if (!kCopies && seen == arguments.unlikely) *first = vectors[kThreadVectors - 1];
}

// The operands are random, since tensor cores draw less power on zeros and then run faster.
template <class T, bool kWgmma>
__global__ void __launch_bounds__(kThreads) multiply(const Arguments arguments) {
  using Sum = std::conditional_t<std::is_same_v<T, int8_t>, int, float>;
  const uint4 left = arguments.memory[threadIdx.x];
  uint32_t a[4] = {left.x, left.y, left.z, left.w};
  Sum sums[kWgmma ? kWgmmaColumns / 2 : 4 * kChains] = {};
  if constexpr (kWgmma) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    // Rows of 128 bytes, and room to align them to the period of the swizzle.
    constexpr int kVectors = (kWgmmaColumns * 128 + 1024) / sizeof(uint4);
    __shared__ uint4 right[kVectors];
    for (int i = threadIdx.x; i < kVectors; i += kThreads) right[i] = arguments.memory[i];
    ptx::publish_shared();
    __syncthreads();
    const uint64_t b = ptx::describe_swizzled((ptx::shared_address(right) + 1023) / 1024 * 1024);
    for (uint32_t& word : a) ptx::pin(word);
    for (Sum& sum : sums) ptx::pin(sum);
#pragma unroll 1
    for (int round = 0; round < kRounds; ++round) {
      ptx::begin_products();
#pragma unroll
      for (int i = 0; i < kChains; ++i) ptx::wgmma<T>(sums, a, ptx::moved(b, i % 4 * 32), true);
      ptx::commit_products();
      ptx::wait_products<0>();  // Meanwhile the other warpgroups keep the tensor cores busy.
      for (Sum& sum : sums) ptx::pin(sum);
    }
#endif
  } else {
    uint2 b[kChains];
#pragma unroll
    for (int i = 0; i < kChains; ++i) {
      b[i] = reinterpret_cast<const uint2*>(arguments.memory + (i + 1) * kThreads)[threadIdx.x];
    }
#pragma unroll 4
    for (int round = 0; round < kRounds; ++round) {
#pragma unroll
      for (int i = 0; i < kChains; ++i) ptx::mma<T>(sums + 4 * i, a, b[i].x, b[i].y);
    }
  }
  Sum total = 0;
#pragma unroll
  for (const Sum sum : sums) total += sum;
  if (total == static_cast<Sum>(arguments.unlikely)) arguments.memory[threadIdx.x].x = 0;
}

}  // namespace

Probe make_probe(int device, ProbeKind kind, Scratch memory) {
  const Gpu gpu{inspect_device(device).facts};
  const Arguments arguments{reinterpret_cast<uint4*>(memory.data())};
  const auto probe = [&](void (*kernel)(Arguments), dim3 blocks, double work) {
    return Probe{[=] {
                   const DeviceGuard guard(device);
                   launch(gpu, kernel, {blocks, kThreads}, arguments);
                 },
                 work};
  };

  const auto blocks = static_cast<unsigned>(memory.size() / (kBlockVectors * sizeof(uint4)));
  const double bytes = static_cast<double>(memory.size()) * kPasses;
  if (kind == ProbeKind::kRead) return probe(move_memory<false>, {blocks, kPasses}, bytes);
  if (kind == ProbeKind::kCopy) return probe(move_memory<true>, {blocks / 2, kPasses}, bytes);

  // For each warp, a product has 16 rows and takes 32 bytes of each.
  const bool hopper = gpu.facts.target == Target::kSm90;
  const unsigned wave = 2 * gpu.facts.multiprocessors;
  const double products = static_cast<double>(wave) * (kThreads / 32) * kRounds * kChains;
  const double int8_work = products * 2 * 16 * (hopper ? kWgmmaColumns : 8) * 32;
  if (kind == ProbeKind::kInt8) {
    return probe(hopper ? multiply<int8_t, true> : multiply<int8_t, false>, wave, int8_work);
  }
  return probe(hopper ? multiply<__nv_bfloat16, true> : multiply<__nv_bfloat16, false>, wave,
               int8_work / 2);
}

}  // namespace trine::cuda
