// A fused kernel on the GPU. It is compiled at its first launch.
#pragma once

#include <atomic>

#include "cuda/expr/codegen.h"
#include "cuda/runtime/gpu.h"

namespace trine::cuda {

class JitProgram final : public FusedProgram {
 public:
  JitProgram(const FusedKernel& kernel, const DeviceFacts& facts);

  size_t scratch_bytes() const override { return plan_.grid.scratch_bytes; }
  std::string source() const override;
  // Every call must be for the same device, because the compiled kernel is loaded only once.
  void launch(const Gpu& gpu, int device, const FusedBuffers& buffers) const;

 private:
  FusedPlan plan_;
  FusedSource source_;
  mutable std::atomic<void*> function_ = nullptr;
};

}  // namespace trine::cuda
