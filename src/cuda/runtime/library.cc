#include "cuda/runtime/library.h"

#include <cuda.h>
#include <dlfcn.h>
#include <link.h>

#include <cstdlib>
#include <filesystem>

#include "core/fail.h"

namespace trine::cuda {
namespace {

void* load(const std::filesystem::path& file) {
  return dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL);
}

}  // namespace

SharedLibrary SharedLibrary::of_driver() {
  void* handle = load("libcuda.so.1");
  if (handle == nullptr) fail<Error::Kind::kDevice>("the GPU needs NVIDIA's driver: ", dlerror());
  return SharedLibrary(handle);
}

SharedLibrary SharedLibrary::of_toolkit(const std::string& name, const char* purpose) {
  constexpr int kMajor = CUDA_VERSION / 1000;
  const std::string file = concat("lib", name, ".so.", kMajor);
  // The Python module's RPATH adds the folders of NVIDIA's wheels to this first search.
  if (void* handle = load(file)) return SharedLibrary(handle);
  const std::string cause = dlerror();
  const char* home = std::getenv("CUDA_HOME");
  for (const char* toolkit : {home, "/usr/local/cuda"}) {
    if (toolkit == nullptr || *toolkit == '\0') continue;
    for (const char* folder : {"lib64", "lib"}) {
      if (void* handle = load(std::filesystem::path(toolkit) / folder / file)) {
        return SharedLibrary(handle);
      }
    }
  }
  fail<Error::Kind::kDevice>(purpose, " needs ", file, ": set CUDA_HOME to a CUDA ", kMajor,
                             " toolkit, or for Python run pip install 'trine[cuda",
                             kMajor == 12 ? "12" : "", "]' (", cause, ")");
}

std::string SharedLibrary::path() const {
  link_map* map = nullptr;
  dlinfo(handle_, RTLD_DI_LINKMAP, static_cast<void*>(&map));
  return map->l_name;
}

void SharedLibrary::load_neighbour(const std::string& file) const {
  load(std::filesystem::path(path()).replace_filename(file));
}

void* SharedLibrary::address_of(const char* name) const {
  void* address = dlsym(handle_, name);
  if (address == nullptr) fail<Error::Kind::kDevice>("cannot find ", name, ": ", dlerror());
  return address;
}

}  // namespace trine::cuda
