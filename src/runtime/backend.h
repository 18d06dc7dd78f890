// What a device must provide. A context owns one back end, which is bound to the context's stream
// or thread count.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string>

#include "runtime/expert_kernels.h"
#include "runtime/kernels.h"
#include "runtime/readback.h"
#include "trine/context.h"

namespace trine {

class BackwardKernels;
class RoundedLinearKernels;
struct MeasureParams;
struct PackParams;
struct StepPlan;

class DeviceMemory {
 public:
  virtual ~DeviceMemory() = default;

  // The memory is aligned for any kernel, and may outlive the back end.
  virtual std::shared_ptr<std::byte> allocate(size_t bytes) = 0;
  virtual size_t free_bytes() const = 0;
  // Copies run in order with the ops. The host's memory may be reused as soon as they return.
  virtual void upload(void* to, const void* from, size_t bytes) = 0;
  virtual void download(void* to, const void* from, size_t bytes) = 0;
  virtual std::unique_ptr<Readback> make_readback(size_t bytes) = 0;
};

// Packs weights whose source lies in the device's own memory.
class PackingKernels {
 public:
  virtual ~PackingKernels() = default;

  virtual void measure(const MeasureParams& params) = 0;
  virtual void pack(const PackParams& params) = 0;
};

namespace detail {

class Backend {
 public:
  static Backend& of(const Context& context) { return *context.backend_; }

  Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  virtual Device device() const = 0;
  virtual std::string description() const = 0;
  virtual void check() = 0;
  virtual void synchronize() = 0;
  // See record() in array.h, and the other two in step_plan.h.
  virtual std::function<void()> record(const std::function<void()>& ops) = 0;
  virtual std::function<void()> compile(StepPlan plan) = 0;
  virtual bool has_given_up() { return false; }

  virtual DeviceMemory& memory() = 0;
  virtual AttentionKernels& attention() = 0;
  virtual LinearKernels& linear() = 0;
  virtual DecoderKernels& decoder() = 0;
  virtual ExpertKernels& experts() = 0;
  virtual ExprKernels& expr() = 0;
  virtual BackwardKernels& backward() = 0;
  // Null on the CPU, where the host packs with the panel codec.
  virtual PackingKernels* packing() { return nullptr; }
  // Null on the CPU, where the ordinary ops serve, because waiting for a result costs nothing.
  virtual RoundedLinearKernels* rounded_linear() { return nullptr; }
};

}  // namespace detail

using detail::Backend;

}  // namespace trine
