#include "trine/context.h"

#include "core/fail.h"
#include "runtime/backend.h"
#include "runtime/devices.h"
#include "runtime/parallel.h"

namespace trine {

Context::Context(Device device, const ContextOptions& options) {
  if (options.threads < 0 || options.threads > kMaxThreads) {
    fail("Context: threads must be from 0 to ", kMaxThreads, ", got ", options.threads);
  }
  backend_ = device.is_cuda() ? cuda::make_backend(device.index, options.stream)
                              : cpu::make_backend(options.threads);
}

Context::Context(Context&&) noexcept = default;
Context& Context::operator=(Context&&) noexcept = default;
Context::~Context() = default;

Device Context::device() const { return backend_->device(); }
std::string Context::description() const { return backend_->description(); }
void Context::check() const { backend_->check(); }

int cuda_device_count() { return cuda::device_count(); }

}  // namespace trine
