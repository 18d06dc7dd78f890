// The two warps of the persistent kernel that load a block's weights ahead of time.
//
// Left to themselves, the other warps would load a projection's weights only once they had finished
// the one before. Those loads would arrive late, and as one burst that delays the mailboxes.
#pragma once

#include "cuda/linear/stream.cuh"
#include "cuda/ptx/bulk.cuh"
#include "cuda/step/arguments.cuh"

namespace trine::cuda {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// How the computing warps and the loading ones keep in step.
class Progress {
 public:
  // One thread calls this before a barrier.
  __device__ void start() {
    passed_ = -1;
    ptx::init_barrier(loaded(), 1);
    ptx::init_barrier(released(), kStreamThreads);
    ptx::publish_shared();
  }

  // Waits for the weights of a projection, and gives up those of the one before.
  __device__ __forceinline__ void take_weights(int index) const {
    ptx::wait_barrier(loaded(), index % 2);
    if (!is_speaker()) ptx::arrive(released());
  }

  // Says that the block has the input of a projection, or skips it. Only now may the next weights
  // be loaded, or they would delay that input.
  __device__ __forceinline__ void pass(int index, bool preloads) {
    if (!is_speaker()) return;
    if (preloads) ptx::arrive(released());
    atomicExch(&passed_, index);
  }

  // A whole warp asks for the latest such projection.
  __device__ __forceinline__ int passed() {
    return uniform(threadIdx.x % 32 == 0 ? atomicMax(&passed_, -1) : 0);
  }

  // These mbarriers have one phase for each projection.
  __device__ uint32_t loaded() const { return ptx::shared_address(&loaded_); }
  __device__ uint32_t released() const { return ptx::shared_address(&released_); }

 private:
  // The last warp is the least likely to be preparing tokens.
  static __device__ bool is_speaker() { return threadIdx.x == kStreamThreads - 1; }

  uint64_t loaded_;
  uint64_t released_;
  int passed_;
};

// Copies the block's whole share of each projection to shared memory, while the block works on the
// one before.
__device__ __forceinline__ void preload(const StepArguments& step, const Progress& progress,
                                        uint32_t shared) {
  if (!step.preloads || threadIdx.x % 32 != 0) return;
#pragma unroll 1
  for (int index = 0; index < step.layers * PersistentLayer::kProjections; ++index) {
    const LinearArguments& arguments = step.linears[index].arguments;
    const StreamLayout& layout = arguments.plan.stream;
    const BlockPanels panels(layout, blockIdx.x);
    const int panel_bytes = arguments.chunks * chunk_bytes(2);
    const int bytes = max(panels.count, 0) * panel_bytes;
    if (index > 0) ptx::wait_barrier(progress.released(), (index - 1) % 2);
    ptx::publish_shared();
    ptx::arrive_expecting(progress.loaded(), bytes << layout.gated);
#pragma unroll 1
    for (int half = 0; half <= layout.gated && bytes > 0; ++half) {
      ptx::copy_range(
          shared + layout.rings_at + half * StreamLayout::kWarps / 2 * layout.ring_bytes,
          arguments.params.weight.data + int64_t{half * layout.panels + panels.first} * panel_bytes,
          bytes, progress.loaded());
    }
  }
}

// Brings the block's coming weights and keys from memory to L2, evenly over the layer.
template <int kDim>
class Prefetcher {
 public:
  __device__ Prefetcher(const StepArguments& step, Progress& progress)
      : step_(step), progress_(progress) {}

  __device__ void run() {
#pragma unroll 1
    for (task_ = 1; task_ < step_.layers * PersistentLayer::kProjections; ++task_) {
      const LinearTask& task = step_.linears[task_];
      const AttentionTask& attention = step_.attentions[task_ / PersistentLayer::kProjections];
      const bool opens_layer = task_ % PersistentLayer::kProjections == 0;
      while (progress_.passed() < task_ - kAhead) __nanosleep(100);
      touch(task);
      if (opens_layer) touch(attention);
      if (step_.prefetches) fetch_linear(task.arguments);
      if (step_.prefetches && opens_layer) fetch_keys(attention);
    }
  }

 private:
  static constexpr int kAhead = 2;  // In projections.
  // This is about one SM's share of the memory's bandwidth. A faster pace only queues the
  // mailboxes' loads behind it.
  static constexpr int kBytesPerCycle = 12;
  static constexpr int kBurst = 4096;
  static constexpr int kMostKeyBytes = 128 << 10;  // Of a layer. More would not stay in L2.

  // Brings a task's description into L1.
  template <class Task>
  static __device__ __forceinline__ void touch(const Task& task) {
    static_assert(sizeof(Task) <= 32 * 32);
    const int word = reinterpret_cast<const int*>(
        &task)[min(threadIdx.x % 32 * 8, static_cast<unsigned>(sizeof(Task) / 4 - 1))];
    if (word == 0x5EED5EED) __nanosleep(0);
  }

  // It stops once the block has got there itself.
  __device__ __forceinline__ void fetch(const void* from, int bytes) {
#pragma unroll 1
    for (int at = 0; at < bytes && progress_.passed() < task_; at += kBurst) {
      const int size = min(bytes - at, kBurst);
      // A time that has passed is far ahead, once the 32-bit difference wraps.
      while (due_ - static_cast<unsigned>(clock()) <= kBurst / kBytesPerCycle) continue;
      due_ = clock() + size / kBytesPerCycle;
      if (threadIdx.x % 32 == 0)
        ptx::prefetch_range(static_cast<const std::byte*>(from) + at, size);
    }
  }

  __device__ __forceinline__ void fetch_linear(const LinearArguments& arguments) {
    const WeightPanels& weight = arguments.params.weight;
    const StreamLayout& layout = arguments.plan.stream;
    const BlockPanels panels(layout, blockIdx.x);
    // All blocks read the norm's weights, so each fetches a line of them.
    const auto* norm = static_cast<const float*>(arguments.params.fusion.norm.weight.data);
    const int column = (threadIdx.x % 32 * gridDim.x + blockIdx.x) * 32;
    if (norm != nullptr && column < weight.columns) ptx::prefetch_far(norm + column);
#pragma unroll 1
    for (int half = 0; half <= layout.gated && panels.count > 0; ++half) {
      const int first = half * layout.panels + panels.first;
      if (weight.scales != nullptr)
        fetch(weight.entry(first, 0),
              panels.count * static_cast<int>(weight.groups) * arguments.entry_bytes);
      fetch(weight.data + first * weight.panel_bytes(),
            panels.count * static_cast<int>(weight.panel_bytes()));
    }
  }

  __device__ __forceinline__ void fetch_keys(const AttentionTask& task) {
    const LeanArguments& arguments = task.arguments;
    const int page_bytes = arguments.page_size * kDim * 2;
    int budget = kMostKeyBytes;
    for_own_parts(task, [&](const LeanPart& part) {
      const int first = part.begin / arguments.by_page_size;
      const int pages = min((max(part.end, 1) - 1) / arguments.by_page_size + 1 - first, 32);
      const int lane = threadIdx.x % 32;
      const int own =
          lane < pages ? static_cast<int>(arguments.page_table.at(part.seq, first + lane)) : 0;
#pragma unroll 1
      for (int i = 0; i < 2 * pages && budget > 0; ++i, budget -= page_bytes) {
        const int place = __shfl_sync(kWholeWarp, own, i / 2) * arguments.page_pieces +
                          part.kv_head * arguments.head_pieces;
        fetch((i % 2 == 0 ? arguments.k_cache : arguments.v_cache) + place, page_bytes);
      }
    });
  }

  const StepArguments& step_;
  Progress& progress_;
  int task_ = 0;
  unsigned due_ = clock();
};

#endif

}  // namespace trine::cuda
