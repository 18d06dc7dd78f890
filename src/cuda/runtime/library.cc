#include "cuda/runtime/library.h"

#include <dlfcn.h>

#include "core/fail.h"

namespace trine::cuda {

SharedLibrary::SharedLibrary(const std::string& file, const char* purpose)
    : handle_(dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL)) {
  if (handle_ == nullptr) {
    fail<Error::Kind::kDevice>(purpose, " needs ", file, " on the library path: ", dlerror());
  }
}

void* SharedLibrary::address_of(const char* name) const {
  void* address = dlsym(handle_, name);
  if (address == nullptr) fail<Error::Kind::kDevice>("cannot find ", name, ": ", dlerror());
  return address;
}

}  // namespace trine::cuda
