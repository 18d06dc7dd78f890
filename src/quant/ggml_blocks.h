// The quantised types of ggml, in which GGUF files hold their matrices. Each cuts a row into blocks
// of codes with their scales. The codes become a CodeMatrix as they are, with no further rounding.
#pragma once

#include <cstdint>
#include <string>

#include "quant/code_matrix.h"

namespace trine {

// A row-major matrix in one of these types. Its bytes need no alignment.
struct BlockMatrix {
  const uint8_t* data = nullptr;
  int64_t rows = 0;
  int64_t columns = 0;
};

struct BlockType {
  // Whether a matrix of this shape is made of whole blocks, and how many bytes it then has.
  bool fits(int64_t rows, int64_t columns) const {
    return (blocks_cross_rows ? rows * columns : columns) % block_weights == 0;
  }
  int64_t bytes(int64_t elements) const {
    return elements / block_weights * block_bytes + trailing_bytes;
  }

  const char* name;
  uint32_t id;
  int64_t block_weights;
  int64_t block_bytes;
  // Of the CodeMatrix. A ternary type takes 4 if its matrix turns out to use the code for +2.
  int least_bits;
  // Reads all the scales at once, and borrows the bytes for the codes. `what` opens each error.
  CodeMatrix (*read)(const std::string& what, const BlockMatrix& matrix);
  bool blocks_cross_rows = false;
  int64_t trailing_bytes = 0;
};

inline constexpr uint32_t kI2sId = 36;
// Files with this id have the blocks of 64 that it finds, or else the older ones of 128.
inline constexpr uint32_t kQ2Id = 42;
const BlockType& older_q2_type();

// Null for any other type.
const BlockType* find_block_type(uint32_t id);

}  // namespace trine
