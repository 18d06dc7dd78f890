// Releasing the GIL, in a way that is safe while the interpreter exits.
//
// Once it starts to exit, CPython ends any other thread that asks for the GIL by unwinding its
// stack. That aborts the process if the stack has C++ frames. So just before that point, the
// exiting thread lets the others reach the edge of native code, and there they sleep until the
// process ends.
#pragma once

#include <nanobind/nanobind.h>

#include <functional>

namespace trine::python {

// Call this once, when the module is imported.
void stop_threads_at_exit();

// Marks native code that may release the GIL or call Python. The GIL is held at both ends.
class NativeScope {
 public:
  NativeScope();
  NativeScope(const NativeScope&) = delete;
  NativeScope& operator=(const NativeScope&) = delete;
  ~NativeScope();
};

// Releases the GIL for its lifetime.
class WithoutGil {
 public:
  WithoutGil() : state_(PyEval_SaveThread()) {}
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;
  ~WithoutGil();

  // Takes the GIL back for one call, on the same thread.
  void with_gil(const std::function<void()>& call) const;
  // Runs Python's signal handlers, and throws what they raise, such as KeyboardInterrupt.
  void check_signals() const;

 private:
  NativeScope scope_;
  PyThreadState* state_;
};

}  // namespace trine::python
