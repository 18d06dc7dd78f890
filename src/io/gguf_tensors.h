// The tensors of a GGUF model, from its one file or from all its parts.
#pragma once

#include <cstdint>
#include <map>
#include <string_view>
#include <vector>

#include "io/gguf_file.h"
#include "quant/ggml_blocks.h"
#include "runtime/array.h"

namespace trine {

struct GgufTensor {
  Dims shape;
  const BlockType* blocks = nullptr;  // Null for plain floats.
  Array array;                        // The floats, or else the bytes. It need not be aligned.
};

struct GgufTensors {
  std::vector<MappedFile> files;
  std::map<std::string_view, GgufTensor> by_name;
};

// Checks that the tensors have known types and exactly fill their files. It reads none of them.
GgufTensors read_gguf_tensors(const GgufFile& first);

}  // namespace trine
