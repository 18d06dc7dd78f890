// Turning one row of x into the form of layout.h: quantised, split into terms, or just copied.
// Several threads share a row, and each takes pieces of 16 elements.
#pragma once

#include "cuda/device/floats.cuh"
#include "cuda/device/reduce.cuh"
#include "cuda/ternary/arguments.cuh"

namespace trine::cuda {

inline constexpr int kPieceColumns = 16;

struct Piece {
  float values[kPieceColumns];
};

class InputRow {
 public:
  __device__ InputRow(const TernaryArguments& arguments, int64_t token, int thread, int threads)
      : x_(arguments.params.x),
        offset_(x_.offset(token)),
        whole_pieces_(arguments.aligned_x ? static_cast<int>(x_.width / kPieceColumns) : 0),
        last_(thread - threads +
              ceil_div(arguments.chunks * (kChunkColumns / kPieceColumns) - thread, threads) *
                  threads),
        thread_(thread),
        threads_(threads) {}

  // This warp's largest magnitude, as bits: they order as floats do, and NaN is the largest. It
  // goes backwards, so that the thread's first piece, usually its only one, is at hand for write().
  __device__ __forceinline__ int peak_bits() {
    int largest = __float_as_int(kMinMagnitude);
#pragma unroll 1
    for (int index = last_; index >= 0; index -= threads_) {
      piece_ = load(index);
#pragma unroll
      for (const float value : piece_.values) largest = max(largest, __float_as_int(fabsf(value)));
    }
    return __reduce_max_sync(kWholeWarp, largest);
  }

  // What takes the row's largest magnitude to 127, or NaN if that is not finite.
  __device__ static float factor_for(int bits) {
    const float peak = __int_as_float(bits);
    return isfinite(peak) ? kInt8Peak / peak : NAN;
  }

  template <Operand kOperand>
  __device__ __forceinline__ void write(float factor, std::byte* row) {
#pragma unroll 1
    for (int index = thread_; index <= last_; index += threads_) {
      if (kOperand != Operand::kInt8 || index != thread_) piece_ = load(index);
      auto* to = reinterpret_cast<uint4*>(row);
      if constexpr (kOperand == Operand::kInt8) {
        to[index] = quantise(piece_, factor);
      } else {
        constexpr int kTerms = terms_of(kOperand);
#pragma unroll
        for (int i = 0; i < 2 * kTerms; ++i) {
          to[(index / 4 * kTerms + i / 2) * 8 + index % 4 * 2 + i % 2] =
              take_term<kOperand>(piece_.values + i % 2 * 8);
        }
      }
    }
  }

 private:
  __device__ __forceinline__ Piece load(int index) const {
    Piece piece;
    const int64_t first = int64_t{index} * kPieceColumns;
    if (index >= whole_pieces_) {
#pragma unroll
      for (int i = 0; i < kPieceColumns; ++i) piece.values[i] = 0;
      if (first >= x_.width) return piece;
      // Rolled up, to keep the code short: a small layer runs for about as long as its code loads.
#pragma unroll 1
      for (int column = 0; column < kPieceColumns; ++column) {
#pragma unroll
        for (int i = 1; i < kPieceColumns; ++i) piece.values[i - 1] = piece.values[i];
        piece.values[kPieceColumns - 1] =
            first + column < x_.width ? load_float(x_, offset_ + (first + column) * x_.step) : 0;
      }
      return piece;
    }
    visit_float(x_.dtype, [&]<class T>(T) {
      constexpr int kLanes = 16 / sizeof(T);
      struct Vector {
        T lanes[kLanes];
      };
      const auto* from =
          reinterpret_cast<const uint4*>(static_cast<const T*>(x_.data) + offset_ + first);
#pragma unroll
      for (int v = 0; v < kPieceColumns / kLanes; ++v) {
        const uint4 bits = from[v];
        const auto vector = bits_as<Vector>(bits);
#pragma unroll
        for (int i = 0; i < kLanes; ++i)
          piece.values[v * kLanes + i] = static_cast<float>(vector.lanes[i]);
      }
    });
    return piece;
  }

  __device__ __forceinline__ static uint4 quantise(const Piece& piece, float factor) {
    // Adding 1.5 * 2^23 rounds to even and leaves the integer in the low byte.
    const auto byte = [&](int i) {
      return __float_as_uint(__fadd_rn(__fmul_rn(piece.values[i], factor), 0x1.8p23F));
    };
    const auto word = [&](int i) {
      return __byte_perm(__byte_perm(byte(i), byte(i + 8), 0x40),
                         __byte_perm(byte(i + 1), byte(i + 9), 0x40), 0x5410);
    };
    return {word(0), word(2), word(4), word(6)};
  }

  // Eight values as 16-bit floats. An f32 gives its leading 8 bits and keeps the others: truncation
  // cannot overflow.
  template <Operand kOperand>
  __device__ __forceinline__ static uint4 take_term(float* values) {
    const auto take = [&](int i) {
      const float whole = values[i];
      if (kOperand != Operand::kSplitF32) return whole;
      const float term = __uint_as_float(__float_as_uint(whole) & 0xFFFF0000U);
      values[i] = isfinite(whole) ? whole - term : 0;
      return isfinite(whole) ? term : whole;
    };
    using T = std::conditional_t<kOperand == Operand::kF16, __half, __nv_bfloat16>;
    const auto word = [&](int i) { return pack_pair<T>(take(i), take(i + 1)); };
    return {word(0), word(2), word(4), word(6)};
  }

  const Rows& x_;
  int64_t offset_;
  int whole_pieces_;
  int last_;  // This thread's last piece; negative if it has none.
  int thread_;
  int threads_;
  Piece piece_;
};

}  // namespace trine::cuda
