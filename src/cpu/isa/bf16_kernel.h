// The interface of the micro-kernels that multiply bf16 on a matrix unit, for dense layers and for
// attention. Targets without one widen both operands to f32.
#pragma once

#include <cstdint>

#include "core/floats.h"

namespace trine::cpu {

// The weight rows in one task of the dense layer.
inline constexpr int64_t kDenseRows = 48;
inline constexpr int64_t kBf16GroupTokens = 16;
inline constexpr int64_t kBf16StepColumns = 32;

// One call sets sums[token * kDenseRows + row] for up to kDenseRows rows. A sum's bits depend only
// on its own row and token.
//
// The tokens come in groups of `group_tokens`. A group is laid out as [columns / 2, group_tokens,
// 2], with zeros up to a multiple of kBf16StepColumns.
struct Bf16Block {
  const BF16* weight;
  int64_t weight_stride;
  int64_t rows;
  int64_t columns;
  const BF16* x;
  int64_t group_tokens;
  int64_t tokens;
  float* sums;
};

// A tile of the right operand holds one step of the depth for this many columns. It is laid out as
// [kBf16StepColumns / 2, kMatrixTileSize, 2].
inline constexpr int kMatrixTileSize = 16;
inline constexpr int64_t kMatrixTileElements = kMatrixTileSize * kBf16StepColumns;
inline constexpr int kProductColumns = 2 * kMatrixTileSize;

// sums [rows, kProductColumns] = left [rows, depth] @ right [depth, kProductColumns], where the
// depth is `steps` times kBf16StepColumns. The rows are rounded up to a multiple of
// kMatrixTileSize, so `left` and `sums` must have room for that. A sum's bits depend only on its
// own row and column, and not on how its steps are divided among calls that accumulate.
struct Bf16Product {
  const BF16* left;
  int64_t left_stride;
  int64_t rows;
  int64_t steps;
  const BF16* right;
  int64_t step_stride;    // From a tile to that of the next step.
  int64_t column_stride;  // From the tile of the first columns to that of the others.
  float* sums;
  int64_t sums_stride;
  bool accumulates = false;
};

struct Bf16Kernel {
  void (*multiply_dense)(const Bf16Block& block);
  void (*multiply)(const Bf16Product& product);
  // A thread calls these before and after a series of calls to `multiply`.
  void (*enter)();
  void (*leave)();
};

}  // namespace trine::cpu
