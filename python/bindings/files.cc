// The readers of a model's files, for the parts of loading that are written in Python.
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/string.h>

#include "bindings.h"
#include "core/overloaded.h"
#include "io/file_limits.h"
#include "io/gguf_file.h"
#include "io/gguf_paths.h"
#include "io/shards.h"
#include "io/tensor_source.h"
#include "models/spec.h"

namespace trine::python {
namespace {

using Path = std::filesystem::path;

// Bytes that are not UTF-8 become U+FFFD.
nanobind::object decode(std::string_view text) {
  const auto size = static_cast<Py_ssize_t>(text.size());
  // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): it is given the size.
  PyObject* decoded = PyUnicode_DecodeUTF8(text.data(), size, "replace");
  if (decoded == nullptr) throw nanobind::python_error();
  return nanobind::steal(decoded);
}

nanobind::dict gguf_metadata(const Path& path) {
  const std::optional<Path> found = find_gguf(path);
  if (!found) fail<Error::Kind::kFile>(path.string(), " is not a GGUF model");
  const GgufFile file(*found);
  const Overloaded to_python{[](std::string_view text) { return decode(text); },
                             [](auto number) { return nanobind::cast(number); }};
  nanobind::dict metadata;
  for (const auto& [key, value] : file.keys()) {
    nanobind::list items;
    value.for_each([&](const GgufItem& item) { items.append(std::visit(to_python, item)); });
    metadata[decode(key)] = value.is_array ? nanobind::object(items) : nanobind::object(items[0]);
  }
  return metadata;
}

}  // namespace

void bind_files(nanobind::module_& module) {
  module.attr("MAX_JSON_BYTES") = kMaxJsonBytes;
  module.attr("MAX_JSON_DEPTH") = kMaxJsonDepth;
  module.def("read_file", [](const Path& path, size_t max_bytes) {
    const MappedFile file(path, max_bytes);
    return nanobind::bytes(file.bytes().data(), file.bytes().size());
  });
  module.def("check_config", [](const Path& folder) { read_spec(*open_tensor_source(folder)); });
  module.def("list_shards", list_shards);
  module.def("find_gguf", find_gguf);
  module.def("gguf_metadata", gguf_metadata);
}

}  // namespace trine::python
