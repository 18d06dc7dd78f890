// Converts one row of x to the layout of layout.h: it is quantised to int8, split into bf16 terms,
// or just copied. Several threads share a row, and each takes pieces of 16 elements.
//
// With kFused, a gated activation and an RMSNorm may come before the quantisation. The norm's
// factor is the same for the whole row, so one pass finds both the sum of squares and the absolute
// maximum.
#pragma once

#include "cuda/device/floats.cuh"
#include "cuda/device/gate.cuh"
#include "cuda/device/reduce.cuh"
#include "cuda/linear/arguments.cuh"
#include "cuda/ptx/copy.cuh"

namespace trine::cuda {

struct Piece {
  float values[kPieceColumns];
};

// The statistics of the part of a row that one warp has read.
struct RowMeasures {
  // The bits of the absolute maximum. As integers they sort as the floats do, with NaN the largest.
  int peak;
  float squares;
};

struct Quantiser {
  float factor = 1;  // Multiplies x before rounding. It is NaN if the row is not finite.
  float unit = 1;    // The dequantisation scale: the value of a quantised 1.
};

template <bool kFused>
class InputRow {
 public:
  __device__ InputRow(const LinearArguments& arguments, int64_t token, int thread, int threads)
      : x_(arguments.params.x),
        fusion_(arguments.params.fusion),
        offset_(x_.offset(token)),
        whole_pieces_(arguments.aligned_x ? static_cast<int>(x_.width / kPieceColumns) : 0),
        last_(thread - threads +
              ceil_div(arguments.chunks * (kChunkColumns / kPieceColumns) - thread, threads) *
                  threads),
        thread_(thread),
        threads_(threads) {
    if (kFused && has_norm() && thread < whole_pieces_) ptx::prefetch_near(norm_weights(thread));
  }

  // Returns this warp's statistics. The loop runs backwards so that the thread's first piece, which
  // is usually its only one, is still in registers for write().
  __device__ __forceinline__ RowMeasures measure() {
    int largest = 0;
#pragma unroll 1
    for (int index = last_; index >= 0; index -= threads_) {
      piece_ = load(index);
#pragma unroll
      for (const float value : piece_.values) largest = max(largest, __float_as_int(fabsf(value)));
    }
    return {__reduce_max_sync(kWholeWarp, largest), kFused ? warp_reduce(squares_, Sum()) : 0};
  }

  // Combines the statistics of the row's warps, of which there are at most 16.
  __device__ __forceinline__ Quantiser quantiser(const RowMeasures* warps, int count) const {
    const RowMeasures own = threadIdx.x % 16 < count ? warps[threadIdx.x % 16] : RowMeasures{};
    int bits = __reduce_max_sync(kWholeWarp, own.peak);
    float gain = 1;
    if (kFused && has_norm()) {
      const float mean =
          __fdividef(warp_reduce<16>(own.squares, Sum()), static_cast<int>(x_.width));
      gain = rsqrtf(mean + fusion_.norm.epsilon);
      bits = __float_as_int(fabsf(__int_as_float(bits) * gain));
    }
    const float peak = __int_as_float(max(bits, __float_as_int(kMinMagnitude)));
    const float factor = isfinite(peak) ? kInt8Peak / peak : NAN;
    return {factor * gain, 1 / factor};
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
  __device__ bool has_norm() const { return fusion_.norm.weight.data != nullptr; }
  __device__ const float* norm_weights(int index) const {
    return static_cast<const float*>(fusion_.norm.weight.data) + index * kPieceColumns;
  }

  __device__ __forceinline__ Piece load(int index) {
    Piece piece;
    const int64_t first = int64_t{index} * kPieceColumns;
    if (index >= whole_pieces_) {
#pragma unroll
      for (int i = 0; i < kPieceColumns; ++i) piece.values[i] = 0;
      // can_fuse ensures that a fused row has only whole pieces.
      if (kFused ? index >= whole_pieces_ : first >= x_.width) return piece;
      // A small layer takes about as long to fetch its instructions as to run them, so this loop is
      // not unrolled.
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
      const T* from = static_cast<const T*>(x_.data) + offset_ + first;
      if (kFused && fusion_.gated) {
        piece = read(from);
        apply_gate(fusion_.gate, piece.values, read(from + x_.width).values);
      } else {
        piece = read(from);
      }
    });
    if (kFused && has_norm()) {
      const Piece weights = read(norm_weights(index));
      float squares[2] = {};
#pragma unroll
      for (int i = 0; i < kPieceColumns; ++i) {
        squares[i % 2] += piece.values[i] * piece.values[i];
        piece.values[i] *= weights.values[i];
      }
      squares_ += squares[0] + squares[1];
    }
    return piece;
  }

  template <class T>
  __device__ __forceinline__ static Piece read(const T* from) {
    constexpr int kLanes = 16 / sizeof(T);
    Piece piece;
#pragma unroll
    for (int v = 0; v < kPieceColumns / kLanes; ++v) {
      const uint4 bits = reinterpret_cast<const uint4*>(from)[v];
      const auto vector = bits_as<Vector<T, kLanes>>(bits);
#pragma unroll
      for (int i = 0; i < kLanes; ++i)
        piece.values[v * kLanes + i] = static_cast<float>(vector.lanes[i]);
    }
    return piece;
  }

  __device__ __forceinline__ static uint4 quantise(const Piece& piece, float factor) {
    // Adding 1.5 * 2^23 rounds to the nearest integer, ties to even, and leaves it in the low byte.
    const auto byte = [&](int i) {
      return __float_as_uint(__fadd_rn(__fmul_rn(piece.values[i], factor), 0x1.8p23F));
    };
    const auto word = [&](int i) {
      return __byte_perm(__byte_perm(byte(i), byte(i + 8), 0x40),
                         __byte_perm(byte(i + 1), byte(i + 9), 0x40), 0x5410);
    };
    return {word(0), word(2), word(4), word(6)};
  }

  // Packs eight values as 16-bit floats. For f32, each call takes the leading 8 significant bits as
  // a bf16 term and leaves the remainder in `values`. It truncates because rounding could overflow.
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
  const FusionParams& fusion_;
  float squares_ = 0;
  int64_t offset_;
  int whole_pieces_;
  int last_;  // This thread's last piece; negative if it has none.
  int thread_;
  int threads_;
  Piece piece_;
};

}  // namespace trine::cuda
