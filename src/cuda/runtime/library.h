// NVIDIA's shared libraries are loaded at first use, so that trine starts where they are missing.
#pragma once

#include <string>

namespace trine::cuda {

// A library that stays loaded for the life of the process.
class SharedLibrary {
 public:
  static SharedLibrary of_driver();
  // Loads a toolkit library of the major CUDA version that trine was built with. It searches the
  // library path, then $CUDA_HOME, then /usr/local/cuda. If that fails, `purpose` begins the
  // message "... needs <file>".
  static SharedLibrary of_toolkit(const std::string& name, const char* purpose);

  std::string path() const;
  // Preloads a file from this library's folder, if it exists, so that the library can later find it
  // by name alone.
  void load_neighbour(const std::string& file) const;

  template <class Function>
  Function* find(const char* name) const {
    return reinterpret_cast<Function*>(address_of(name));
  }

 private:
  explicit SharedLibrary(void* handle) : handle_(handle) {}

  void* address_of(const char* name) const;

  void* handle_;
};

// Declares a member that points to the function of the same name in the member `library`.
// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a name being declared.
#define TRINE_IMPORT(function) \
  decltype(::function)* function = library.find<decltype(::function)>(#function)
// NOLINTEND(bugprone-macro-parentheses)

}  // namespace trine::cuda
