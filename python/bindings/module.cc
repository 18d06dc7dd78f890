#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cstring>

#include "bindings.h"
#include "call.h"
#include "core/fail.h"
#include "runtime/devices.h"

namespace trine::python {
namespace {

PyObject* exception_for(Error::Kind kind) {
  switch (kind) {
    case Error::Kind::kValue: return PyExc_ValueError;
    case Error::Kind::kType: return PyExc_TypeError;
    case Error::Kind::kFile: return PyExc_OSError;
    case Error::Kind::kMemory: return PyExc_MemoryError;
    case Error::Kind::kDevice: break;
  }
  return PyExc_RuntimeError;
}

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    // Messages quote files, which may hold any bytes.
    const nb::object text = nb::steal(PyUnicode_DecodeUTF8(
        error.what(), static_cast<Py_ssize_t>(std::strlen(error.what())), "replace"));
    PyErr_SetObject(exception_for(error.kind()), text.ptr());
  }
}

// Memory for the results and scratch of frameworks that cannot lend us theirs.
void bind_buffer(nb::module_& module) {
  nb::class_<Array>(module, "Buffer")
      .def("__init__",
           [](Array* self, const std::vector<int64_t>& shape, const char* dtype, int device) {
             new (self)
                 Array(Array::allocate(context_for(device_at(device)),
                                       dtype_named(dtype).value_or(DType::kU8), Dims(shape)));
           })
      .def("__dlpack__",
           [](const Array& self, const nb::kwargs& options) {
             // It is complete before Python sees it, so it is ready for any stream.
             if (options.contains("copy") && nb::bool_(options["copy"])) {
               throw nb::buffer_error("a result of trine cannot copy itself; import it, then copy");
             }
             return to_capsule(self);
           })
      .def("__dlpack_device__",
           [](const Array& self) { return dlpack_device(self.view.device()); });
}

// A line for each GPU, or a single one that says why there is none.
std::vector<std::string> describe_gpus() {
  const GpuSurvey survey = cuda::survey_gpus();
  if (survey.gpus.empty()) return {concat("none (", why_no_gpus(survey), ")")};
  std::vector<std::string> lines;
  for (int index = 0; index < std::ssize(survey.gpus); ++index) {
    try {
      lines.push_back(context_for(Device::cuda(index)).description());
    } catch (const Error& error) {
      if (error.kind() == Error::Kind::kValue) throw;  // The fault is TRINE_CUDA_TARGET's.
      lines.emplace_back(error.what());
    }
  }
  return lines;
}

void bind(nb::module_& module) {
  // Fused functions at module level outlive the interpreter's last collection.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate);
  stop_threads_at_exit();
  module.def("cuda_device_count", cuda_device_count);
  module.def("describe", [](int device) { return context_for(device_at(device)).description(); });
  module.def("describe_gpus", describe_gpus);
  module.def("default_device", [] {
    const auto [device, warning] = default_device(cuda::survey_gpus());
    return nb::make_tuple(device.is_cuda() ? device.index : -1, warning);
  });
  module.def("describe_libraries", cuda::describe_libraries);
  module.def("check",
             [](int device, bool every_gpu) { check_contexts(device_at(device), every_gpu); });
  bind_buffer(module);
  bind_attention(module);
  bind_linear(module);
  bind_fused(module);
  bind_decoder_ops(module);
  bind_model(module);
  bind_files(module);
  bind_bench(module);
}

}  // namespace
}  // namespace trine::python

NB_MODULE(_core, module) { trine::python::bind(module); }
