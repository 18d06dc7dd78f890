// Launches the persistent kernel (kernel.cuh), for one context.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>

#include "cuda/runtime/gpu.h"
#include "cuda/step/plan.h"

namespace trine::cuda {

class PersistentSteps {
 public:
  // It reads TRINE_PERSISTENT, whose values docs/contributing.md lists.
  PersistentSteps();

  // Returns the launch of a plan on the current device, which must be `device`. It is empty if the
  // blocks would not all be resident, if memory is short, or once a launch has given up.
  std::function<void(const Gpu&)> prepare(int device, const Gpu& gpu, const PersistentPlan& plan);

  // Whether a launch has given up since the last call. It waits for the stream if so.
  bool has_given_up(const Gpu& gpu);

 private:
  bool enabled_ = true;
  std::shared_ptr<int> gave_up_;  // Pinned, so that the kernel can write it.
  // The plans of a context run one after the other, so they share their mailboxes.
  std::shared_ptr<std::byte> mail_;
  size_t mail_bytes_ = 0;
  bool stalls_ = false;
  uint64_t patience_ = 0;  // In nanoseconds.
};

}  // namespace trine::cuda
