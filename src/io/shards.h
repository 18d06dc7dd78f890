// The safetensors files of a model's folder: one whole, or the shards that an index names.
#pragma once

#include <filesystem>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "io/mapped_file.h"
#include "runtime/array.h"

namespace trine {

inline constexpr const char* kWholeFile = "model.safetensors";
inline constexpr const char* kIndexFile = "model.safetensors.index.json";

// Their names, none of which leads out of the folder. The shards need not be there yet.
std::set<std::string> list_shards(const std::filesystem::path& folder);

struct Shards {
  std::vector<MappedFile> files;
  std::map<std::string, Array> tensors;  // As read_safetensors gives them.
};

Shards read_shards(const std::filesystem::path& folder);

}  // namespace trine
