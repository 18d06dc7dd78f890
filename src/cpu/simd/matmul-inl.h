// The f32 GEMM micro-kernel for packed weights. It broadcasts elements of A against vectors of B,
// in a register tile of up to kMatmulRows rows by two or four vectors. Each result has a single
// accumulator, which is summed in order along the depth (K), so its bits do not depend on the other
// rows in the tile.
#if defined(TRINE_CPU_MATMUL_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TRINE_CPU_MATMUL_INL_H
#undef TRINE_CPU_MATMUL_INL_H
#else
#define TRINE_CPU_MATMUL_INL_H
#endif

#include "cpu/simd/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace trine::cpu::HWY_NAMESPACE {

inline constexpr int kMatmulRows = 6;

struct Matrix {
  const float* at(int64_t row, int64_t column) const { return data + row * stride + column; }

  const float* data;
  int64_t stride;
};

// The transpose of a Matrix, which A may also be.
struct Transposed {
  const float* at(int64_t row, int64_t column) const { return data + column * stride + row; }

  const float* data;
  int64_t stride;
};

// `width` must be a multiple of four vectors. `finish` is a copy, so that the compiler need not
// reload its captures after each store.
template <int kRows, class Left, class Finish>
HWY_INLINE void multiply_rows(Left a, Matrix b, int64_t depth, int64_t width, const Finish finish) {
  constexpr int kVectors = kHas32Registers || kRows <= 2 ? 4 : 2;
  for (int64_t column = 0; column < width; column += kVectors * kLanes) {
    Vector sums[kRows][kVectors];
#pragma GCC unroll 24
    for (int i = 0; i < kRows * kVectors; ++i) sums[i / kVectors][i % kVectors] = splat(0);
#pragma GCC unroll 2
    for (int64_t k = 0; k < depth; ++k) {
      Vector right[kVectors];
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        right[v] = load(b.data + k * b.stride + column + v * kLanes);
      }
#pragma GCC unroll 6
      for (int row = 0; row < kRows; ++row) {
        const Vector left = splat(*a.at(row, k));
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) sums[row][v] = hn::MulAdd(left, right[v], sums[row][v]);
      }
    }
#pragma GCC unroll 24
    for (int i = 0; i < kRows * kVectors; ++i) {
      finish(i / kVectors, column + i % kVectors * kLanes, sums[i / kVectors][i % kVectors]);
    }
  }
}

// Computes A [rows, depth] @ B [depth, width] for at most kMatmulRows rows, and calls the epilogue
// finish(row, column, vector) on each vector of the product.
template <class Left = Matrix, class Finish>
HWY_NOINLINE void multiply(Left a, Matrix b, int64_t rows, int64_t depth, int64_t width,
                           Finish finish) {
  with_constant<kMatmulRows>(
      rows, [&](auto count) HWY_ATTR { multiply_rows<count()>(a, b, depth, width, finish); });
}

}  // namespace trine::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
