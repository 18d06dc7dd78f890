#include "engine/checkpoint.h"

#include <algorithm>
#include <cstring>

#include "core/floats.h"
#include "engine/json.h"
#include "engine/safetensors.h"

namespace trine {
namespace {

constexpr const char* kWhole = "model.safetensors";
constexpr const char* kIndex = "model.safetensors.index.json";

std::set<std::string> list_files(const std::filesystem::path& folder) {
  std::error_code ignored;
  if (exists(folder / kWhole, ignored)) return {kWhole};
  if (!exists(folder / kIndex, ignored)) {
    fail<Error::Kind::kFile>(folder.string(), " has neither ", kWhole, " nor ", kIndex,
                             "; only safetensors checkpoints are read");
  }
  const JsonObject shards = JsonObject::read(folder / kIndex).object("weight_map");
  std::set<std::string> files;
  for (const std::string& tensor : shards.keys()) {
    const std::string file = shards.text(tensor);
    if (std::filesystem::path(file).filename() != file) {
      shards.fail("a shard must be a file in the model's folder, got ", file);
    }
    files.insert(file);
  }
  return files;
}

}  // namespace

Checkpoint::Checkpoint(const std::filesystem::path& folder) : folder_(folder) {
  for (const std::string& file : list_files(folder)) {
    for (auto& [name, array] : read_safetensors(files_.emplace_back(folder / file))) {
      // Old checkpoints saved this table, which follows from the config.
      if (name.ends_with(".rotary_emb.inv_freq")) continue;
      total_bytes_ += array.bytes().size();
      if (!tensors_.emplace(name, std::move(array)).second) fail(label(name), " is in two shards");
    }
  }
}

std::string Checkpoint::label(const std::string& name) const {
  return concat(folder_.string(), ": the tensor ", name);
}

Array Checkpoint::take(const std::string& name) {
  const auto found = tensors_.find(name);
  if (found == tensors_.end()) fail(label(name), " is missing");
  if (used_.insert(name).second) used_bytes_ += found->second.bytes().size();
  return found->second;
}

Array Checkpoint::take_floats(const std::string& name, const Dims& shape) {
  Array array = take(name);
  if (!is_float(array.view.dtype())) {
    fail(label(name), " must be f32, f16 or bf16 by config.json, got ", array.view.dtype());
  }
  expect_shape(name, array.view, shape);
  return array;
}

bool Checkpoint::are_equal(const std::string& name, const std::string& other) {
  const Array a = take(name);
  const Array b = take(other);
  if (name == other) return true;
  if (a.view.dtype() != b.view.dtype() || a.view.shape() != b.view.shape()) return false;
  constexpr size_t kPiece = size_t{16} << 20U;
  for (size_t first = 0; first < a.bytes().size(); first += kPiece) {
    const size_t size = std::min(kPiece, a.bytes().size() - first);
    if (std::memcmp(&a.bytes()[first], &b.bytes()[first], size) != 0) return false;
    release(a.bytes().subspan(first, size));
    release(b.bytes().subspan(first, size));
  }
  return true;
}

void Checkpoint::release(std::span<const std::byte> part) const {
  for (const MappedFile& file : files_) file.release(part);
}

void Checkpoint::expect_shape(const std::string& name, const Tensor& tensor,
                              const Dims& shape) const {
  if (tensor.shape() != shape) {
    fail(label(name), " must be ", shape, " by config.json, got ", tensor.shape());
  }
}

void Checkpoint::expect_all_used() const {
  for (const auto& [name, array] : tensors_) {
    if (!used_.contains(name)) {
      fail(label(name), " has no place in the model that config.json describes");
    }
  }
}

}  // namespace trine
