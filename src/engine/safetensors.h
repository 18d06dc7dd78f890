#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "ops/array.h"

namespace trine {

// The tensors of one safetensors file, as read-only views of its mapping.
std::map<std::string, Array> read_safetensors(const std::filesystem::path& path);

}  // namespace trine
