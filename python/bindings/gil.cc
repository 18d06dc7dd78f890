#include "gil.h"

#include <pthread.h>
#include <unistd.h>

#include <chrono>
#include <optional>
#include <thread>

namespace trine::python {
namespace {

namespace nb = nanobind;

// The GIL guards these.
int open_scopes = 0;
thread_local int own_scopes = 0;
bool ran_exit_handlers = false;
std::optional<std::thread::id> exiting_thread;

[[noreturn]] void sleep_for_ever() {
  while (true) pause();
}

void stop_if_exiting() {
  if (!exiting_thread || exiting_thread == std::this_thread::get_id()) return;
  open_scopes -= own_scopes;
  PyEval_SaveThread();
  sleep_for_ever();
}

void take_gil(PyThreadState* state) {
  try {
    PyEval_RestoreThread(state);
  } catch (...) {
    sleep_for_ever();  // This thread's kernel outlasted the wait below, and CPython is ending it.
  }
}

// The GIL is released at least once, so that a thread between two calls also gets to stop.
void wait_for_other_threads(void* /*unused*/) noexcept {
  if (!ran_exit_handlers) return;  // atexit was only cleared, as multiprocessing does in a child.
  exiting_thread = std::this_thread::get_id();
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(2);
  do {
    const WithoutGil unlocked;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  } while (open_scopes > own_scopes && std::chrono::steady_clock::now() < deadline);
}

}  // namespace

void stop_threads_at_exit() {
  // Other atexit handlers may still need their threads. atexit drops its handlers' arguments after
  // it has run them all, so the destructor of this capsule is the last thing to run before the exit
  // begins.
  const nb::capsule last(&ran_exit_handlers, wait_for_other_threads);
  const nb::object note = nb::cpp_function([](nb::handle) { ran_exit_handlers = true; });
  nb::module_::import_("atexit").attr("register")(note, last);
  pthread_atfork(nullptr, nullptr, [] { open_scopes = own_scopes; });
}

NativeScope::NativeScope() {
  stop_if_exiting();
  ++open_scopes;
  ++own_scopes;
}

NativeScope::~NativeScope() {
  --open_scopes;
  --own_scopes;
  stop_if_exiting();
}

WithoutGil::~WithoutGil() { take_gil(state_); }

void WithoutGil::with_gil(const std::function<void()>& call) const {
  take_gil(state_);
  try {
    stop_if_exiting();
    call();
  } catch (...) {
    PyEval_SaveThread();
    throw;
  }
  PyEval_SaveThread();
}

void WithoutGil::check_signals() const {
  with_gil([] {
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
  });
}

}  // namespace trine::python
