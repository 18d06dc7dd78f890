// The bf16 micro-kernels for Intel's AMX, whose tdpbf16ps treats subnormal numbers as zero.
//
// The dense layer multiplies a tile of 16 weight rows by 32 columns, loaded straight from the
// row-major weight, with a group of tokens. Tiles 0 to 2 hold the sums of 48 rows, and tile 3 the
// tokens. The general product keeps 32 by 32 sums in tiles 0 to 3.
#ifdef __x86_64__
#include <algorithm>

#include "core/arithmetic.h"
#include "cpu/isa/amx.h"
#include "cpu/isa/bf16_kernel.h"

namespace trine::cpu {
namespace {

static_assert(kDenseRows == int64_t{3} * kTileHeight && kMatrixTileSize == kTileHeight);

TRINE_AMX inline void multiply_step(const BF16* weight, int64_t stride, const BF16* x,
                                    int64_t x_bytes) {
  const int64_t bytes = stride * int64_t{sizeof(BF16)};
  order_memory(weight);
  _tile_loadd(3, x, x_bytes);
  _tile_loadd(4, weight, bytes);
  _tile_dpbf16ps(0, 4, 3);
  _tile_loadd(5, weight + kTileHeight * stride, bytes);
  _tile_dpbf16ps(1, 5, 3);
  _tile_loadd(6, weight + kTileHeight * stride * 2, bytes);
  _tile_dpbf16ps(2, 6, 3);
  order_memory();
}

// Fetches one step's worth of the next task's rows. A core reads fastest from a few sequential
// streams, so this does not follow the tiles, which cross 48 rows.
[[gnu::always_inline]] inline void prefetch_next_task(const Bf16Block& block, int64_t column) {
  constexpr int64_t kStreams = 8;
  constexpr int64_t kStreamRows = kDenseRows / kStreams;
  const BF16* next = block.weight + kDenseRows * block.weight_stride + kStreamRows * column;
  for (int64_t line = 0; line < kStreamRows; ++line, next += kBf16StepColumns) {
    for (int64_t stream = 0; stream < kStreams; ++stream) {
      __builtin_prefetch(next + stream * kStreamRows * block.weight_stride, 0, 2);
    }
  }
}

TRINE_AMX void multiply_group(const Bf16Block& block, const BF16* x, bool is_first,
                              float (*sums)[kBf16GroupTokens]) {
  const int64_t x_bytes = 4 * block.group_tokens;
  _tile_zero(0);
  _tile_zero(1);
  _tile_zero(2);
  for (int64_t column = 0; column < block.columns; column += kBf16StepColumns) {
    const BF16* weight = block.weight + column;
    const int64_t count = std::min(kBf16StepColumns, block.columns - column);
    if (block.rows == kDenseRows && count == kBf16StepColumns) {
      if (is_first) prefetch_next_task(block, column);
      multiply_step(weight, block.weight_stride, x + column * block.group_tokens, x_bytes);
    } else {
      // A tile at the weight's edge is padded with zeros in a copy.
      BF16 edge[kDenseRows][kBf16StepColumns] = {};
      for (int64_t row = 0; row < block.rows; ++row) {
        std::copy_n(weight + row * block.weight_stride, count, edge[row]);
      }
      multiply_step(edge[0], kBf16StepColumns, x + column * block.group_tokens, x_bytes);
    }
  }
  _tile_stored(0, sums[0], sizeof(*sums));
  _tile_stored(1, sums[kTileHeight], sizeof(*sums));
  _tile_stored(2, sums[kDenseRows - kTileHeight], sizeof(*sums));
}

void multiply_dense(const Bf16Block& block) {
  configure_tiles(static_cast<uint16_t>(4 * block.group_tokens));
  alignas(64) float sums[kDenseRows][kBf16GroupTokens];
  for (int64_t first = 0; first < block.tokens; first += block.group_tokens) {
    multiply_group(block, block.x + first * round_up(block.columns, kBf16StepColumns), first == 0,
                   sums);
    for (int64_t token = 0; token < std::min(block.group_tokens, block.tokens - first); ++token) {
      for (int64_t row = 0; row < kDenseRows; ++row) {
        block.sums[(first + token) * kDenseRows + row] = sums[row][token];
      }
    }
  }
  release_tiles();
}

// Computes one tile of rows or, if kTall, two.
template <bool kTall>
TRINE_AMX void multiply_rows(const Bf16Product& product, int64_t row) {
  constexpr int64_t kLineBytes = kBf16StepColumns * sizeof(BF16);
  const int64_t left_bytes = product.left_stride * int64_t{sizeof(BF16)};
  const int64_t sums_bytes = product.sums_stride * int64_t{sizeof(float)};
  float* upper = product.sums + row * product.sums_stride;
  float* lower = kTall ? upper + kTileHeight * product.sums_stride : nullptr;
  if (product.accumulates) {
    _tile_loadd(0, upper, sums_bytes);
    _tile_loadd(1, upper + kMatrixTileSize, sums_bytes);
    if constexpr (kTall) {
      _tile_loadd(2, lower, sums_bytes);
      _tile_loadd(3, lower + kMatrixTileSize, sums_bytes);
    }
  } else {
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
  }
  const BF16* left = product.left + row * product.left_stride;
  const BF16* right = product.right;
  for (int64_t step = 0; step < product.steps; ++step) {
    _tile_loadd(4, left, left_bytes);
    _tile_loadd(6, right, kLineBytes);
    _tile_dpbf16ps(0, 4, 6);
    _tile_loadd(7, right + product.column_stride, kLineBytes);
    _tile_dpbf16ps(1, 4, 7);
    if constexpr (kTall) {
      _tile_loadd(5, left + kTileHeight * product.left_stride, left_bytes);
      _tile_dpbf16ps(2, 5, 6);
      _tile_dpbf16ps(3, 5, 7);
    }
    left += kBf16StepColumns;
    right += product.step_stride;
  }
  _tile_stored(0, upper, sums_bytes);
  _tile_stored(1, upper + kMatrixTileSize, sums_bytes);
  if constexpr (kTall) {
    _tile_stored(2, lower, sums_bytes);
    _tile_stored(3, lower + kMatrixTileSize, sums_bytes);
  }
}

TRINE_AMX void multiply(const Bf16Product& product) {
  order_memory(&product);
  for (int64_t row = 0; row < product.rows; row += int64_t{2} * kTileHeight) {
    product.rows - row > kTileHeight ? multiply_rows<true>(product, row)
                                     : multiply_rows<false>(product, row);
  }
  order_memory();
}

}  // namespace

extern const Bf16Kernel kBf16Amx{.multiply_dense = multiply_dense,
                                 .multiply = multiply,
                                 .enter = use_whole_tiles,
                                 .leave = release_tiles};

}  // namespace trine::cpu
#endif
