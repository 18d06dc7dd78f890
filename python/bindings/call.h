// One call from Python: its framework, context, arguments, outputs and scratch.
#pragma once

#include <nanobind/nanobind.h>

#include <memory>
#include <optional>
#include <type_traits>
#include <variant>
#include <vector>

#include "dlpack.h"
#include "gil.h"
#include "runtime/parallel.h"
#include "trine/context.h"

namespace trine::python {

// Python names a device by its CUDA index, or -1 for the CPU.
inline Device device_at(int index) { return index < 0 ? Device::cpu() : Device::cuda(index); }
inline int index_of(Device device) { return device.is_cuda() ? device.index : -1; }

// A context is made at its first use, and kept for the life of the process. This needs the GIL.
const Context& context_for(Device device, const ContextOptions& options = {});
// Throws if any context of the device, or of every GPU in use, has met a bad index.
void check_contexts(Device device, bool every_gpu);

[[noreturn]] void refuse_type(const char* op, const char* name, const char* expected,
                              nb::handle got);

// The opposite of needs_torch_op in _ops/routing.py, in half its time. Give it each array of a
// call.
class DirectTest {
 public:
  // Whether the value is an array, and its library neither traces it nor records its gradient.
  bool passes(nb::handle array);

 private:
  std::optional<bool> grad_enabled_;
};

struct Framework;

class Call {
 public:
  struct Output {
    nb::object object;
    Tensor view;
    bool is_new = false;
  };

  // The first array decides the framework, the device and the stream. With `takes_bool`, a bool
  // array is viewed as u8, where it would otherwise be refused.
  Call(const char* op, const char* name, nb::handle first, bool takes_bool = false);

  const char* op() const { return op_; }
  const Tensor& first() const { return first_; }
  const Context& context() const { return *context_; }

  // Views stay valid while the call lives.
  Tensor view(const char* name, nb::handle array);
  // The same for an array of the caller's that the op will write.
  Tensor written(const char* name, nb::handle array);
  // The same for a tuple of them, with fewer calls into Python.
  std::vector<Tensor> all_written(const char* name, const nb::tuple& arrays);
  std::optional<Tensor> optional_view(const char* name, nb::handle array);
  // Options from Python's or NumPy's scalars. An array is refused, since it may be on a GPU.
  bool flag(const char* name, nb::handle value) const;
  std::optional<float> optional_number(const char* name, nb::handle value) const;
  std::optional<int64_t> optional_integer(const char* name, nb::handle value) const;
  std::variant<float, Tensor> number_or_view(const char* name, nb::handle value);
  // `given` itself, or a new array if that is None.
  Output output(nb::handle given, DType dtype, const Dims& shape);
  Scratch scratch(size_t bytes);
  // What to return to Python once the op is queued.
  nb::object result(const Output& output) const;

  template <class Body>
  decltype(auto) run(Body body) const {
    const WithoutGil unlocked;
    const LoopScope loops({.borrowed = borrowed_});
    if constexpr (std::is_void_v<decltype(body(*context_))>) {
      body(*context_);
      if (waits_) synchronize(*context_);
    } else {
      return body(*context_);  // A new weight, which is complete.
    }
  }

 private:
  NativeScope scope_;
  const char* op_;
  bool takes_bool_;
  const Framework* framework_;
  Tensor first_;
  uintptr_t stream_ = 0;
  // Whether to synchronise after the op, because some array's library works on another stream.
  // DLPack orders our work after that library's, but does not order its next use of the memory
  // after ours.
  bool waits_ = false;
  OpenMpRegion borrowed_ = nullptr;
  const Context* context_ = nullptr;
  std::vector<nb::object> kept_;
  std::unique_ptr<std::byte[]> host_scratch_;
};

}  // namespace trine::python
