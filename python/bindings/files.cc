// The readers of a model's files, for the parts of loading that are written in Python.
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/string.h>

#include "bindings.h"
#include "io/file_limits.h"
#include "io/shards.h"
#include "io/tensor_source.h"
#include "models/spec.h"

namespace trine::python {

void bind_files(nanobind::module_& module) {
  using Path = std::filesystem::path;
  module.attr("MAX_JSON_BYTES") = kMaxJsonBytes;
  module.attr("MAX_JSON_DEPTH") = kMaxJsonDepth;
  module.def("read_file", [](const Path& path, size_t max_bytes) {
    const MappedFile file(path, max_bytes);
    return nanobind::bytes(file.bytes().data(), file.bytes().size());
  });
  module.def("check_config", [](const Path& folder) { read_spec(*open_tensor_source(folder)); });
  module.def("list_shards", list_shards);
}

}  // namespace trine::python
