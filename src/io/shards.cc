#include "io/shards.h"

#include "io/file_limits.h"
#include "io/json.h"
#include "io/safetensors.h"

namespace trine {
namespace {

// Errors quote a shard's path as it is, so its name must be printable.
bool is_shard_name(const std::string& name) {
  return name.size() <= kMaxNameBytes && name.ends_with(".safetensors") &&
         std::filesystem::path(name).filename() == name && printable(name) == name;
}

}  // namespace

std::set<std::string> list_shards(const std::filesystem::path& folder) {
  if (is_listed(folder / kWholeFile)) return {kWholeFile};
  if (!is_listed(folder / kIndexFile)) {
    fail<Error::Kind::kFile>(folder.string(), " has neither ", kWholeFile, " nor ", kIndexFile,
                             "; only safetensors checkpoints are read");
  }
  const JsonObject index = JsonObject::read(folder / kIndexFile).object("weight_map");
  const std::vector<std::string> tensors = index.keys();
  if (tensors.size() > kMaxTensors) index.fail("more tensors than the limit of ", kMaxTensors);
  std::set<std::string> names;
  for (const std::string& tensor : tensors) {
    const std::string name = index.text(tensor);
    if (!is_shard_name(name)) {
      index.fail("a shard must be a file in the model's folder, named *.safetensors, got ", name);
    }
    names.insert(name);
  }
  if (names.size() > kMaxShards) index.fail("more shards than the limit of ", kMaxShards);
  return names;
}

Shards read_shards(const std::filesystem::path& folder) {
  Shards shards;
  size_t header_bytes = 0;
  for (const std::string& name : list_shards(folder)) {
    const MappedFile& file = shards.files.emplace_back(folder / name);
    header_bytes += safetensors_header(file).size();
    if (header_bytes > kMaxJsonBytes) {
      fail(file.path().string(), " brings the headers to ", header_bytes,
           " bytes, past the limit of ", kMaxJsonBytes);
    }
  }
  for (const MappedFile& file : shards.files) {
    std::map<std::string, Array> tensors = read_safetensors(file);
    shards.tensors.merge(tensors);  // Leaves behind the names that it has already.
    if (!tensors.empty()) {
      fail(folder.string(), ": the tensor ", printable(tensors.begin()->first),
           " is in two shards");
    }
    if (shards.tensors.size() > kMaxTensors) {
      fail(folder.string(), ": more tensors than the limit of ", kMaxTensors);
    }
  }
  return shards;
}

}  // namespace trine
