// What the choice of a kernel may depend on. Plain data, so that plans are tested without a GPU.
#pragma once

namespace trine::cuda {

// From the most general kernels to the most specialised.
enum class Target { kGeneral, kSm80, kSm90 };

struct DeviceFacts {
  int multiprocessors = 0;
  Target target = Target::kSm80;
};

// Self-resetting counters in a context, for blocks that must learn which of them ended last.
inline constexpr int kCounters = 4096;

}  // namespace trine::cuda
