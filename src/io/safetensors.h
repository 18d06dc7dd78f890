#pragma once

#include <map>
#include <string>
#include <string_view>

#include "io/mapped_file.h"
#include "runtime/array.h"

namespace trine {

// The JSON at the start of the file, not yet parsed.
std::string_view safetensors_header(const MappedFile& file);

// The tensors of one safetensors file, as read-only views of its mapping. The format does not
// promise that they are aligned.
std::map<std::string, Array> read_safetensors(const MappedFile& file);

}  // namespace trine
