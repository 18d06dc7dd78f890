#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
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

Array copy_to(const Array& buffer, Device device) {
  const Context& context = context_for(device);
  const Array host = on_host(context_for(buffer.view.device()), buffer.view);
  Array copy = Array::allocate(context, host.view.dtype(), host.view.shape());
  upload(context, host.view.data(), copy.view);
  synchronize(context);
  return copy;
}

// __dlpack__ of the array API standard. A buffer is complete before Python sees it, so it is ready
// for any stream.
nb::object export_buffer(const Array& self, nb::handle /*stream*/, nb::handle max_version,
                         std::optional<DlpackDevice> dl_device, std::optional<bool> copy) {
  const Device own = self.view.device();
  const DlpackDevice wanted = dl_device.value_or(dlpack_device(own));
  const std::optional<Device> device = from_dlpack_device(wanted);
  if (!device) {
    throw nb::buffer_error(concat("dl_device must be the CPU or one of this machine's GPUs, got (",
                                  wanted.first, ", ", wanted.second, ")")
                               .c_str());
  }
  if (*device != own && copy == false) {
    throw nb::buffer_error(
        concat("copy=False, but an array on ", own, " must be copied to reach ", *device).c_str());
  }
  const bool copies = *device != own || copy == true;
  return to_capsule(copies ? copy_to(self, *device) : self, max_version, copies);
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
      .def("__dlpack__", export_buffer, nb::kw_only(), nb::arg("stream") = nb::none(),
           nb::arg("max_version") = nb::none(), nb::arg("dl_device") = nb::none(),
           nb::arg("copy") = nb::none())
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
  bind_experts(module);
  bind_fused(module);
  bind_decoder_ops(module);
  bind_model(module);
  bind_files(module);
  bind_bench(module);
}

}  // namespace
}  // namespace trine::python

NB_MODULE(_core, module) { trine::python::bind(module); }
