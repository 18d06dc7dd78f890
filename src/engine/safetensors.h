#pragma once

#include <map>
#include <string>

#include "engine/mapped_file.h"
#include "ops/array.h"

namespace trine {

// The tensors of one safetensors file, as read-only views of its mapping.
std::map<std::string, Array> read_safetensors(const MappedFile& file);

}  // namespace trine
