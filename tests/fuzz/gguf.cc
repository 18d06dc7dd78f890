// An input is one GGUF file, or the two parts of a split one.
#include <algorithm>
#include <cmath>
#include <string>

#include "folder.h"
#include "io/gguf_paths.h"
#include "io/gguf_tensors.h"
#include "io/tensor_source.h"
#include "models/spec.h"

namespace trine::fuzz {
namespace {

// What the packers and the kernels rely on.
void check_codes(const CodeMatrix& matrix) {
  const GroupScales& scales = matrix.scales;
  require(matrix.columns % scales.groups() == 0, "groups divide a row");
  std::vector<int8_t> codes(matrix.columns);
  const int most = (1 << (matrix.bits - 1)) - 1;
  const int least = matrix.bits == 2 ? -1 : -most - 1;
  for (int64_t row = 0; row < matrix.rows; ++row) {
    matrix.read_row(row, codes.data());
    require(std::ranges::min(codes) >= least && std::ranges::max(codes) <= most,
            "codes fit their bits");
    for (int64_t group = 0; group < scales.groups(); ++group) {
      require(std::isfinite(scales.at(row, group)) && std::isfinite(scales.offset_at(row, group)),
              "scales are finite");
    }
  }
}

// AddressSanitizer does not watch mapped files, so the decoders read copies of the tensors.
void check_tensors(const std::filesystem::path& folder) {
  const GgufFile first(find_gguf(folder).value_or(folder));
  for (const auto& [key, value] : first.keys()) value.for_each([](const GgufItem&) {});
  const GgufTensors tensors = read_gguf_tensors(first);
  for (const auto& [name, tensor] : tensors.by_name) {
    const auto* begin = static_cast<const char*>(tensor.array.view.data());
    const char* end = begin + tensor.array.view.elements() * size_of(tensor.array.view.dtype());
    const auto holds_it = [&](const MappedFile& file) {
      return begin >= file.bytes().data() && end <= file.bytes().data() + file.bytes().size();
    };
    require(std::ranges::any_of(tensors.files, holds_it), "every tensor lies in a file");
    if (tensor.blocks == nullptr || tensor.shape.size() != 2) continue;
    const std::vector<uint8_t> copy(begin, end);
    check_codes(tensor.blocks->read(first.name(), {copy.data(), tensor.shape[0], tensor.shape[1]}));
  }
}

void check_source(const std::filesystem::path& folder) {
  const std::unique_ptr<TensorSource> source = open_tensor_source(folder);
  const ModelSpec spec = read_spec(*source);
  for (const auto& [name, tensor] : source->map_tensors()) {
    require(std::isfinite(tensor.factor), "a factor is finite");
    if (!tensor.stored_row) continue;
    for (int64_t row = 0; row < spec.dim; ++row) {
      require(tensor.stored_row(row) < spec.dim, "a row stays in its head");
    }
  }
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::vector<std::string_view> files = split_files(data, size);
  const Folder folder;
  folder.write(files.size() == 1 ? "a.gguf" : "a-00001-of-00002.gguf", files[0]);
  if (files.size() > 1) folder.write("a-00002-of-00002.gguf", files[1]);
  folder.read(check_tensors);
  folder.read(check_source);
  return 0;
}

}  // namespace trine::fuzz
