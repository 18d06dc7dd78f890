// Loops that do nothing but move memory or multiply, and so find what a device can do at best.
#pragma once

#include <functional>

namespace trine {

enum class ProbeKind {
  kRead,   // Reads all of some memory.
  kCopy,   // Copies half of it to the other half.
  kFloat,  // Multiplies and adds in registers: f32 on the CPU, bf16 on the GPU's tensor cores.
  kInt8,   // The same with the instructions of the int8 kernels.
};

// A probe's memory is a multiple of this, and holds random floats.
inline constexpr int kProbeBlockBytes = 2 << 20;

struct Probe {
  // On a GPU it is queued on the default stream.
  std::function<void()> run;
  // Of one run: bytes read plus bytes written, or else multiplications plus additions.
  double work = 0;
};

}  // namespace trine
