#include "core/fail.h"
#include "runtime/backend.h"
#include "runtime/devices.h"

namespace trine::cuda {
namespace {

[[noreturn]] void refuse(int device) {
  fail<Error::Kind::kDevice>("cannot use cuda:", device,
                             ": trine was built without CUDA; rebuild it with TRINE_CUDA=ON");
}

}  // namespace

int device_count() { return 0; }
std::unique_ptr<Backend> make_backend(int device, void* /*stream*/) { refuse(device); }
Probe make_probe(int device, ProbeKind /*kind*/, Scratch /*memory*/) { refuse(device); }
std::map<std::string, std::string> describe_libraries() { return {}; }

}  // namespace trine::cuda
