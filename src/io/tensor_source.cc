#include "io/tensor_source.h"

#include <utility>
#include <vector>

#include "io/gguf_paths.h"
#include "io/gguf_source.h"
#include "io/shards.h"

namespace trine {
namespace {

// A folder as transformers saves it, with config.json and safetensors files.
class SafetensorsFolder final : public TensorSource {
 public:
  explicit SafetensorsFolder(std::filesystem::path folder) : folder_(std::move(folder)) {}

  std::string name() const override { return folder_.string(); }
  std::string config_name() const override { return "config.json"; }
  std::string stored_name(const std::string& tensor) const override { return tensor; }

  JsonObject config() const override {
    JsonObject config = JsonObject::read(folder_ / "config.json");
    // transformers would load this file in place of the usual ones.
    if (const std::string weights = config.text("transformers_weights", kWholeFile);
        weights != kWholeFile && weights != kIndexFile) {
      config.fail("transformers_weights must be ", kWholeFile, " or ", kIndexFile, ", got ",
                  weights);
    }
    return config;
  }

  std::optional<JsonObject> generation_config() const override {
    const std::filesystem::path path = folder_ / "generation_config.json";
    return is_listed(path) ? std::optional(JsonObject::read(path)) : std::nullopt;
  }

  std::map<std::string, StoredTensor> map_tensors() override {
    Shards shards = read_shards(folder_);
    files_ = std::move(shards.files);
    std::map<std::string, StoredTensor> tensors;
    for (const auto& [name, array] : shards.tensors) tensors[name] = {array, array.view.shape()};
    return tensors;
  }

  void release(std::span<const std::byte> part) const override {
    for (const MappedFile& file : files_) file.release(part);
  }

 private:
  std::filesystem::path folder_;
  std::vector<MappedFile> files_;
};

}  // namespace

std::unique_ptr<TensorSource> open_tensor_source(const std::filesystem::path& path) {
  if (const std::optional<std::filesystem::path> file = find_gguf(path)) return open_gguf(*file);
  return std::make_unique<SafetensorsFolder>(path);
}

}  // namespace trine
