// The properties of a GPU that the choice of a kernel may depend on. They are plain data, so that
// the choice can be tested without a GPU.
#pragma once

#include <cstdint>

namespace trine::cuda {

// The GPU code paths, from the most general to the most specialised. kGeneral takes the fallback
// kernel of each op, and kSm90 adds the kernels that need Hopper.
enum class Target { kGeneral, kSm80, kSm90 };

inline constexpr int64_t kMaxBlocks = INT32_MAX;  // CUDA's limit on gridDim.x.
inline constexpr int kMaxGridRows = 65535;        // And on gridDim.y.

// The shared memory that a block can count on. The sm_80 path also runs on sm_86, sm_89 and sm_120,
// which have less than an A100.
inline constexpr int kSm80SharedBytes = 99 << 10;
inline constexpr int kSm90SharedBytes = 227 << 10;
// A kernel that fills shared memory leaves this much for its static __shared__ arrays.
inline constexpr int kStaticSharedBytes = 1 << 10;

struct DeviceFacts {
  // The most shared memory that one block may ask for.
  int shared_limit() const {
    if (shared_bytes > 0) return shared_bytes;
    return target == Target::kSm90 ? kSm90SharedBytes : kSm80SharedBytes;
  }

  int multiprocessors = 0;
  Target target = Target::kSm80;
  int shared_bytes = 0;  // The card's own limit for a block, or 0 to take the least of its target.
};

// A stride in a TMA tensor map must be less than this many bytes.
inline constexpr int64_t kMapStrideLimit = int64_t{1} << 40;

// A context owns this many atomic counters, through which blocks learn which of them finished last,
// or claim tiles. They wrap round to 0, so they need no clearing between kernels.
inline constexpr int kCounters = 4096;

}  // namespace trine::cuda
