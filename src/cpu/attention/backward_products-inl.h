// The matrix products of attention's backward pass. Their operands and results are f32 matrices in
// a thread's buffers (backward_work.h). A product runs on the f32 GEMM micro-kernel, or is rounded
// to bf16 for a matrix unit.
#if defined(TRINE_CPU_ATTENTION_BACKWARD_PRODUCTS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TRINE_CPU_ATTENTION_BACKWARD_PRODUCTS_INL_H
#undef TRINE_CPU_ATTENTION_BACKWARD_PRODUCTS_INL_H
#else
#define TRINE_CPU_ATTENTION_BACKWARD_PRODUCTS_INL_H
#endif

#include <algorithm>

#include "cpu/attention/backward_work.h"
#include "cpu/isa/bf16_kernel.h"
#include "cpu/simd/matmul-inl.h"
#include "cpu/simd/quads-inl.h"

HWY_BEFORE_NAMESPACE();
namespace trine::cpu::HWY_NAMESPACE {

inline constexpr int kColumns = 4 * kLanes;

struct Product {
  float* data;
  int64_t stride;
  bool adds;
};

// to = a @ b, or to += a @ b. It takes a few columns of b at a time, so that they stay in L1.
// depth_of(rows, columns) gives the part of the depth that the mask leaves for a tile of the
// result.
template <class Left, class Depth>
void multiply_block(Left a, Matrix b, int rows, int width, Product to, const Depth& depth_of) {
  for (int first = 0; first < width; first += kColumns) {
    for (int top = 0; top < rows; top += kMatmulRows) {
      const int count = std::min(kMatmulRows, rows - top);
      const backward::Span depth =
          depth_of(backward::Span{top, top + count}, backward::Span{first, first + kColumns});
      if (depth.size() <= 0) continue;
      float* corner = to.data + top * to.stride + first;
      multiply(Left{a.at(top, depth.begin), a.stride}, {b.at(depth.begin, first), b.stride}, count,
               depth.size(), kColumns,
               [corner, to](int64_t row, int64_t column, Vector sum) HWY_ATTR {
                 float* at = corner + row * to.stride + column;
                 store(to.adds ? hn::Add(load(at), sum) : sum, at);
               });
    }
  }
}

// Writes factor * from^T. Both matrices must have room for whole vectors along each axis. A factor
// of 1 keeps every bit.
inline void transpose(Matrix from, int rows, int columns, float factor, float* to, int64_t stride) {
  for (int64_t column = 0; column < columns; column += kLanes) {
    for (int row = 0; row < rows; row += kQuad) {
      Vector parts[kQuad];
      for (int i = 0; i < kQuad; ++i) parts[i] = load(from.at(row + i, column));
      for (int i = 0; i < kQuad && factor != 1; ++i) parts[i] = hn::Mul(parts[i], splat(factor));
      transpose_quads(parts);
      for (int i = 0; i < kQuad; ++i) {
        store_quads(kF32, parts[i], to + (column + i) * stride + row, kQuad * stride);
      }
    }
  }
}

// Multiplies on a matrix unit, which takes the numbers along the depth in pairs of bf16, each in
// one 32-bit word. The buffers hold those words as floats. Operands are padded with zeros to whole
// steps.
class RoundedProducts {
 public:
  RoundedProducts(const Bf16Kernel& unit, backward::Buffers& buffers)
      : unit_(unit), buffers_(buffers) {}

  // to = a @ b, or to += a @ b.
  template <class Left>
  void multiply(Left a, Matrix b, int rows, int depth, int width, Product to) const {
    const int padded = round_up(depth, int{kBf16StepColumns});
    const int64_t stride = padded + kBf16StepColumns;  // Not a power of two.
    pack_left(a, rows, depth, stride);
    for (int first = 0; first < width; first += kProductColumns) {
      pair_rows({b.at(0, first), b.stride}, depth, kProductColumns, buffers_.right);
      unit_.multiply({.left = reinterpret_cast<const BF16*>(buffers_.left),
                      .left_stride = stride,
                      .rows = rows,
                      .steps = padded / kBf16StepColumns,
                      .right = reinterpret_cast<const BF16*>(buffers_.right),
                      .step_stride = kMatrixTileElements,
                      .column_stride = int64_t{padded} * kMatrixTileSize,
                      .sums = to.adds ? buffers_.sums : to.data + first,
                      .sums_stride = to.adds ? kProductColumns : to.stride});
      for (int64_t row = 0; to.adds && row < rows; ++row) {
        float* at = to.data + row * to.stride + first;
        for (int i = 0; i < kProductColumns; i += kLanes) {
          store(hn::Add(load(at + i), load(buffers_.sums + row * kProductColumns + i)), at + i);
        }
      }
    }
  }

 private:
  // Rounds half away from zero, into the upper 16 bits. A NaN's payload must not carry.
  static HWY_INLINE hn::Vec<decltype(kU32)> rounded(const float* from) {
    const Vector value = load(from);
    const Vector half =
        hn::IfThenZeroElse(hn::IsNaN(value), hn::BitCast(kF32, hn::Set(kU32, 0x8000)));
    return hn::Add(hn::BitCast(kU32, value), hn::BitCast(kU32, half));
  }

  // Writes [columns / kMatrixTileSize, pairs of rows, kMatrixTileSize] words.
  static void pair_rows(Matrix from, int rows, int columns, float* to) {
    const int64_t pairs = round_up(rows, int{kBf16StepColumns}) / 2;
    const auto zero = hn::Zero(kU32);
    for (int64_t pair = 0; pair < pairs; ++pair) {
      for (int64_t column = 0; column < columns; column += kLanes) {
        const auto low = 2 * pair < rows ? rounded(from.at(2 * pair, column)) : zero;
        const auto high = 2 * pair + 1 < rows ? rounded(from.at(2 * pair + 1, column)) : zero;
        const auto words =
            hn::Or(hn::ShiftRight<16>(low), hn::And(high, hn::Set(kU32, 0xFFFF0000)));
        const int64_t within = column % kMatrixTileSize;
        store(hn::BitCast(kF32, words),
              to + (column - within) * pairs + pair * kMatrixTileSize + within);
      }
    }
  }

  void pack_left(Matrix a, int rows, int depth, int64_t stride) const {
    for (int row = 0; row < rows; ++row) {
      BF16* to = reinterpret_cast<BF16*>(buffers_.left) + row * stride;
      for (int i = 0; i < depth; i += kLanes) store(load(a.at(row, i)), to + i);
      std::fill(to + depth, to + stride - kBf16StepColumns, BF16());
    }
  }

  void pack_left(Transposed a, int rows, int depth, int64_t stride) const {
    const int pairs = round_up(depth, int{kBf16StepColumns}) / 2;
    for (int top = 0; top < rows; top += kMatrixTileSize) {
      pair_rows({a.at(top, 0), a.stride}, depth, kMatrixTileSize, buffers_.right);
      transpose({buffers_.right, kMatrixTileSize}, pairs, kMatrixTileSize, 1,
                buffers_.left + top * stride / 2, stride / 2);
    }
  }

  const Bf16Kernel& unit_;
  backward::Buffers& buffers_;
};

}  // namespace trine::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
