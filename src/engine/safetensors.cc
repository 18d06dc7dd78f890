// The format: a little-endian 64-bit length, a JSON header of that length, then the tensors' bytes.
#include "engine/safetensors.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "engine/json.h"

namespace trine {
namespace {

static_assert(std::endian::native == std::endian::little);

DType dtype_of(const JsonObject& entry) {
  static const std::map<std::string, DType> kNames = {
      {"F32", DType::kF32}, {"F16", DType::kF16}, {"BF16", DType::kBF16}, {"I8", DType::kI8},
      {"U8", DType::kU8},   {"I32", DType::kI32}, {"I64", DType::kI64}};
  const auto found = kNames.find(entry.text("dtype"));
  if (found == kNames.end()) entry.fail("the dtype ", entry.text("dtype"), " is not supported");
  return found->second;
}

Tensor shape_of(const JsonObject& entry) {
  const DType dtype = dtype_of(entry);
  const std::vector<int64_t> shape = entry.integers("shape");
  try {
    return {nullptr, dtype, Dims(shape)};
  } catch (const Error& error) {
    entry.fail(error.what());
  }
}

}  // namespace

std::map<std::string, Array> read_safetensors(const MappedFile& file) {
  const std::filesystem::path& path = file.path();
  std::string_view bytes = file.bytes();
  uint64_t header_bytes = 0;
  if (bytes.size() >= sizeof(header_bytes)) std::memcpy(&header_bytes, bytes.data(), 8);
  if (bytes.starts_with("version https://git-lfs")) {
    fail<Error::Kind::kFile>(path.string(), " is a Git LFS pointer; fetch it with git lfs pull");
  }
  if (bytes.size() < 8 || header_bytes > bytes.size() - 8) {
    fail<Error::Kind::kFile>(path.string(), " is cut off or is not a safetensors file: its ",
                             bytes.size(), " bytes do not hold its header");
  }
  const JsonObject header = JsonObject::parse(bytes.substr(8, header_bytes), path.string());
  bytes.remove_prefix(8 + header_bytes);

  std::map<std::string, Array> tensors;
  for (const std::string& name : header.keys()) {
    if (name == "__metadata__") continue;
    const JsonObject entry = header.object(name);
    const Tensor form = shape_of(entry);
    const int64_t item = size_of(form.dtype());
    const int64_t size = form.elements() * item;
    const std::vector<int64_t> range = entry.integers("data_offsets");
    if (range.size() != 2 || range[0] < 0 || range[1] < range[0] || range[1] - range[0] != size) {
      entry.fail("data_offsets must span the ", size, " bytes of ", form.dtype(), " ",
                 form.shape());
    }
    if (range[1] > std::ssize(bytes)) {
      fail<Error::Kind::kFile>(path.string(), " is cut off: ", name, " ends at byte ",
                               8 + header_bytes + range[1], " of ", file.bytes().size());
    }
    const char* data = bytes.data() + range[0];
    Array array{Tensor(data, form.dtype(), form.shape()), file.owner()};
    // The format does not promise alignment.
    if (reinterpret_cast<intptr_t>(data) % item != 0) {
      array = Array::allocate(Context(), form.dtype(), form.shape());
      std::copy_n(data, size, static_cast<char*>(array.view.data()));
      file.release(std::as_bytes(std::span(data, size)));
    }
    tensors.emplace(name, std::move(array));
  }
  return tensors;
}

}  // namespace trine
