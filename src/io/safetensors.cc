// The format: a little-endian 64-bit length, a JSON header of that length, then the tensors'
// bytes, which have no gaps and no overlaps.
#include "io/safetensors.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <tuple>
#include <vector>

#include "io/file_limits.h"
#include "io/json.h"

namespace trine {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr size_t kLengthBytes = sizeof(uint64_t);

// A tensor, and its bytes among those after the header.
struct Entry {
  std::string name;
  Tensor form;
  int64_t begin = 0;
  int64_t end = 0;
};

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
  if (!entry.is_list("shape")) entry.fail("shape must be a list");
  const std::vector<int64_t> shape = entry.integers("shape");
  try {
    return {nullptr, dtype, Dims(shape)};
  } catch (const Error& error) {
    entry.fail(error.what());
  }
}

Entry read_entry(const JsonObject& header, const std::string& name) {
  if (name.size() > kMaxNameBytes) {
    header.fail("a tensor's name is past the limit of ", kMaxNameBytes, " bytes: ", name);
  }
  const JsonObject entry = header.object(name);
  const Tensor form = shape_of(entry);
  const int64_t size = form.elements() * size_of(form.dtype());
  const std::vector<int64_t> range = entry.integers("data_offsets");
  if (range.size() != 2 || range[0] < 0 || range[1] < range[0] || range[1] - range[0] != size) {
    entry.fail("data_offsets must span the ", size, " bytes of ", form.dtype(), " ", form.shape());
  }
  return {name, form, range[0], range[1]};
}

// In the order of their bytes.
std::vector<Entry> read_entries(const JsonObject& header) {
  std::vector<std::string> names = header.keys();
  std::erase(names, "__metadata__");
  if (names.size() > kMaxTensors) header.fail("more tensors than the limit of ", kMaxTensors);
  std::vector<Entry> entries;
  entries.reserve(names.size());
  for (const std::string& name : names) entries.push_back(read_entry(header, name));
  std::ranges::sort(entries, {},
                    [](const Entry& entry) { return std::tie(entry.begin, entry.end); });
  return entries;
}

}  // namespace

std::string_view safetensors_header(const MappedFile& file) {
  const std::string_view bytes = file.bytes();
  refuse_lfs_pointer(file);
  uint64_t length = 0;
  if (bytes.size() >= kLengthBytes) std::memcpy(&length, bytes.data(), kLengthBytes);
  if (bytes.size() < kLengthBytes || length > bytes.size() - kLengthBytes) {
    fail<Error::Kind::kFile>(file.path().string(), " is cut off or is not a safetensors file: its ",
                             bytes.size(), " bytes do not hold its header");
  }
  if (length > kMaxJsonBytes) {
    fail(file.path().string(), ": a header of ", length, " bytes is past the limit of ",
         kMaxJsonBytes);
  }
  return bytes.substr(kLengthBytes, length);
}

std::map<std::string, Array> read_safetensors(const MappedFile& file) {
  const std::string path = file.path().string();
  const std::string_view text = safetensors_header(file);
  const JsonObject header = JsonObject::parse(text, path, JsonObject::Keys::kUnique);
  const size_t data_start = kLengthBytes + text.size();
  const std::string_view data = file.bytes().substr(data_start);

  std::map<std::string, Array> tensors;
  int64_t covered = 0;
  for (const auto& [name, form, begin, end] : read_entries(header)) {
    if (begin != covered) {
      header.fail("tensors must not overlap or leave gaps, but ", name, " starts at offset ", begin,
                  " and not ", covered);
    }
    if (end > std::ssize(data)) {
      fail<Error::Kind::kFile>(path, " is cut off: ", printable(name), " ends at byte ",
                               data_start + end, " of ", file.bytes().size());
    }
    tensors[name] = {Tensor(data.data() + begin, form.dtype(), form.shape()), file.owner()};
    covered = end;
  }
  if (covered != std::ssize(data)) {
    header.fail(std::ssize(data) - covered, " bytes at the end belong to no tensor");
  }
  return tensors;
}

}  // namespace trine
