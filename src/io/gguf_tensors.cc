#include "io/gguf_tensors.h"

#include <algorithm>
#include <string>

#include "io/file_limits.h"
#include "io/gguf_paths.h"

namespace trine {
namespace {

// The types that trine does not read. Forks of ggml have given some ids two meanings.
std::string other_type_name(uint32_t id) {
  static const std::map<uint32_t, const char*> kNames = {
      {9, "Q8_1"},          {10, "Q2_K"},    {11, "Q3_K"},    {15, "Q8_K"},    {16, "IQ2_XXS"},
      {17, "IQ2_XS"},       {18, "IQ3_XXS"}, {19, "IQ1_S"},   {20, "IQ4_NL"},  {21, "IQ3_S"},
      {22, "IQ2_S"},        {23, "IQ4_XS"},  {24, "I8"},      {25, "I16"},     {26, "I32"},
      {27, "I64"},          {28, "F64"},     {29, "IQ1_M"},   {37, "I8_S"},    {38, "TL1"},
      {39, "MXFP4 or TL2"}, {40, "NVFP4"},   {134, "IQ1_BN"}, {135, "IQ2_BN"}, {143, "PTQ1_0"}};
  const auto found = kNames.find(id);
  return concat(found == kNames.end() ? "" : concat(found->second, " "), "with id ", id);
}

uint64_t padded(const GgufFile& file, uint64_t size) {
  return (size + file.alignment() - 1) / file.alignment() * file.alignment();
}

std::string_view data_of(const GgufFile& file) {
  const std::string_view bytes = file.mapping().bytes();
  return bytes.substr(std::min(file.data_start(), bytes.size()));
}

int64_t elements_of(const GgufRecord& record) {
  return Tensor(nullptr, DType::kU8, record.shape).elements();
}

// Nothing marks which of its two layouts a file has. The older takes fewer bytes, so the next
// tensor starts sooner. Where padding hides that, the bytes that only the newer would use are
// zeros.
const BlockType& q2_type_of(const GgufFile& file) {
  const BlockType& newer = *find_block_type(kQ2Id);
  const BlockType& older = older_q2_type();
  const std::string_view data = data_of(file);
  const std::vector<GgufRecord>& records = file.records();
  const BlockType* likely = &newer;
  for (size_t index = 0; index < records.size(); ++index) {
    const GgufRecord& record = records[index];
    if (record.type != kQ2Id) continue;
    const uint64_t end =
        index + 1 < records.size() ? records[index + 1].offset : padded(file, data.size());
    const uint64_t newer_bytes = newer.bytes(elements_of(record));
    const uint64_t older_bytes = older.bytes(elements_of(record));
    if (end - record.offset != padded(file, older_bytes)) return newer;
    if (end - record.offset != padded(file, newer_bytes)) return older;
    const std::string_view spare =
        data.substr(std::min(record.offset + older_bytes, data.size()), newer_bytes - older_bytes);
    if (spare.find_first_not_of('\0') != std::string_view::npos) return newer;
    likely = &older;
  }
  return *likely;
}

// With no memory yet.
GgufTensor describe(const GgufFile& file, const GgufRecord& record, const BlockType& q2_type) {
  static const std::map<uint32_t, DType> kFloats = {
      {0, DType::kF32}, {1, DType::kF16}, {30, DType::kBF16}};
  const Dims& shape = record.shape;
  if (const auto found = kFloats.find(record.type); found != kFloats.end()) {
    return {shape, nullptr, {Tensor(nullptr, found->second, shape), nullptr}};
  }
  const BlockType* type = record.type == kQ2Id ? &q2_type : find_block_type(record.type);
  if (type == nullptr) {
    file.fail("the tensor ", record.name, " has the type ", other_type_name(record.type),
              ", which is not supported");
  }
  const int64_t elements = elements_of(record);
  const int64_t columns = shape.size() == 0 ? 1 : shape[shape.size() - 1];
  if (!type->fits(elements / columns, columns)) {
    file.fail("the tensor ", record.name, " is ", shape, ", which does not divide into ",
              type->name, "'s blocks of ", type->block_weights);
  }
  return {shape, type, {Tensor(nullptr, DType::kU8, {type->bytes(elements)}), nullptr}};
}

void add_tensors(const GgufFile& file, GgufTensors& tensors) {
  const std::string_view data = data_of(file);
  const BlockType& q2_type = q2_type_of(file);
  uint64_t covered = 0;
  for (const GgufRecord& record : file.records()) {
    GgufTensor tensor = describe(file, record, q2_type);
    if (record.offset != covered) {
      file.fail("tensors must not overlap or leave gaps, but ", record.name, " starts at offset ",
                record.offset, " and not ", covered);
    }
    const Tensor form = tensor.array.view;
    const uint64_t end = covered + form.elements() * size_of(form.dtype());
    if (end > data.size()) {
      fail<Error::Kind::kFile>(file.name(), " is cut off: ", printable(record.name),
                               " ends at byte ", file.data_start() + end, " of ",
                               file.mapping().bytes().size());
    }
    tensor.array = {Tensor(data.data() + covered, form.dtype(), form.shape()),
                    file.mapping().owner()};
    if (!tensors.by_name.emplace(record.name, tensor).second) {
      file.fail("the tensor ", record.name, " comes twice");
    }
    covered = padded(file, end);
  }
  if (covered < data.size()) {
    file.fail(data.size() - covered, " bytes at the end belong to no tensor");
  }
  if (tensors.by_name.size() > kMaxTensors) {
    file.fail("more tensors than the limit of ", kMaxTensors);
  }
  tensors.files.push_back(file.mapping());
}

// A file that has been merged from parts says that it has none.
int64_t count_parts(const GgufFile& file) {
  return std::max<int64_t>(file.integer("split.count", 0, kMaxShards, 1), 1);
}

void expect_part(const GgufFile& file, int64_t index, int64_t parts) {
  const int64_t found = file.integer("split.no", 0, kMaxShards, 0);
  if (found != index || count_parts(file) != parts) {
    file.fail("expected part ", index + 1, " of ", parts, ", got part ", found + 1, " of ",
              count_parts(file));
  }
}

}  // namespace

GgufTensors read_gguf_tensors(const GgufFile& first) {
  const int64_t parts = count_parts(first);
  expect_part(first, 0, parts);
  GgufTensors tensors;
  add_tensors(first, tensors);
  if (parts == 1) return tensors;

  size_t header_bytes = first.data_start();
  for (int64_t index = 1; index < parts; ++index) {
    const std::optional<std::filesystem::path> path = gguf_part(first.mapping().path(), index);
    if (!path) {
      first.fail("the first of ", parts, " parts must be named as in NAME-00001-of-00002.gguf");
    }
    const GgufFile file(*path);
    expect_part(file, index, parts);
    header_bytes += file.data_start();
    if (header_bytes > kMaxGgufHeaderBytes) {
      file.fail("the headers come to ", header_bytes, " bytes, past the limit of ",
                kMaxGgufHeaderBytes);
    }
    add_tensors(file, tensors);
  }
  const int64_t count = std::ssize(tensors.by_name);
  if (const int64_t stated = first.integer("split.tensors.count", 0, kMaxTensors, count);
      stated != count) {
    first.fail("split.tensors.count is ", stated, ", but the parts hold ", count, " tensors");
  }
  return tensors;
}

}  // namespace trine
