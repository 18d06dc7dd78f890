// NVIDIA's shared libraries are loaded at first use, so that trine starts where they are missing.
#pragma once

#include <string>

namespace trine::cuda {

// Stays loaded for the life of the process.
class SharedLibrary {
 public:
  // `purpose` completes "... needs <file>".
  SharedLibrary(const std::string& file, const char* purpose);

  template <class Function>
  Function* find(const char* name) const {
    return reinterpret_cast<Function*>(address_of(name));
  }

 private:
  void* address_of(const char* name) const;

  void* handle_;
};

// Declares a member that points to the function of the same name in the member `library`.
// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a name being declared.
#define TRINE_IMPORT(function) \
  decltype(::function)* function = library.find<decltype(::function)>(#function)
// NOLINTEND(bugprone-macro-parentheses)

}  // namespace trine::cuda
