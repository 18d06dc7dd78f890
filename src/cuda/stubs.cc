#include "core/fail.h"
#include "cuda/backend.h"

namespace trine::cuda {

int device_count() { return 0; }

std::unique_ptr<Backend> make_backend(int device, void* /*stream*/) {
  fail<Error::Kind::kDevice>("cannot use cuda:", device,
                             ": trine was built without CUDA; rebuild it with TRINE_CUDA=ON");
}

}  // namespace trine::cuda
