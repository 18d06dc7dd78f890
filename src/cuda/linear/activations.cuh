// Converts one row of x to the layout of layout.h: it is quantised to int8, split into bf16 terms,
// or just copied. Several threads share a row, and each takes pieces of 16 elements.
//
// With kFused, a gated activation and an RMSNorm may come before the conversion. The norm's
// factor is the same for the whole row, so one pass finds both the sum of squares and the absolute
// maximum.
#pragma once

#include "cuda/device/floats.cuh"
#include "cuda/device/gate.cuh"
#include "cuda/device/reduce.cuh"
#include "cuda/linear/arguments.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/math.cuh"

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
  float factor = 1;  // Multiplies x before rounding. For int8 it is NaN if the row is not finite.
  float unit = 1;    // The dequantisation scale: the value of a quantised 1.
};

template <class T>
__device__ __forceinline__ Piece piece_of(const uint4 (&vectors)[sizeof(T)]) {
  const auto elements = bits_as<Vector<T, kPieceColumns>>(vectors);
  Piece piece;
#pragma unroll
  for (int i = 0; i < kPieceColumns; ++i) piece.values[i] = static_cast<float>(elements.lanes[i]);
  return piece;
}

template <class T>
__device__ __forceinline__ Piece read_piece(const T* from) {
  uint4 vectors[sizeof(T)];
#pragma unroll
  for (int v = 0; v < sizeof(T); ++v) vectors[v] = reinterpret_cast<const uint4*>(from)[v];
  return piece_of<T>(vectors);
}

// Reads the pieces of x from its tensor. The persistent kernel has a source of its own.
template <bool kFusedValue>
class TensorPieces {
 public:
  static constexpr bool kFused = kFusedValue;
  // Whether the thread has registers to hold a norm's weights while it waits for x.
  static constexpr bool kHoldsWeights = false;

  __device__ TensorPieces(const LinearArguments& arguments, int first_token)
      : x_(arguments.params.x),
        fusion_(arguments.params.fusion),
        is_aligned_(arguments.aligned_x),
        first_token_(first_token) {}

  __device__ __forceinline__ void select(int token) {
    token_ = first_token_ + token;
    if constexpr (!kFused) offset_ = x_.offset(token_);
  }

  // The piece has at least one element of the row.
  __device__ __forceinline__ Piece read(int index) const {
    Piece piece = {};
    const int64_t first = int64_t{index} * kPieceColumns;
    // can_fuse ensures that a fused row has only whole, aligned pieces.
    if (!kFused && (!is_aligned_ || first + kPieceColumns > x_.width)) {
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
      const T* from =
          static_cast<const T*>(x_.data) + (kFused ? token_ * x_.strides[0] : offset_) + first;
      piece = kFused && fusion_.gated ? read_gated(from) : read_piece(from);
    });
    return piece;
  }

 private:
  // It takes half a piece at a time, to save registers.
  template <class T>
  __device__ __forceinline__ Piece read_gated(const T* from) const {
    using Half = Vector<T, kPieceColumns / 2>;
    struct Words {
      uint4 vectors[sizeof(T) / 2];
    };
    const auto read_half = [&](int half, int is_up) {
      return reinterpret_cast<const Words*>(from + is_up * x_.width)[half];
    };
    Words words[2][2] = {{read_half(0, 0), read_half(0, 1)}};
    Piece piece;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (half == (sizeof(T) == 2 ? 0 : 1))
        words[1][0] = read_half(1, 0), words[1][1] = read_half(1, 1);
      float gate[kPieceColumns / 2], up[kPieceColumns / 2];
#pragma unroll
      for (int i = 0; i < kPieceColumns / 2; ++i) {
        gate[i] = bits_as<Half>(words[half][0]).lanes[i];
        up[i] = bits_as<Half>(words[half][1]).lanes[i];
      }
      apply_gate(fusion_.gate, gate, up);
#pragma unroll
      for (int i = 0; i < kPieceColumns / 2; i += 2) {
        // A gate in the previous layer's epilogue stores a bf16, and both must give the same bits.
        if (std::is_same_v<T, __nv_bfloat16> && fusion_.dtype == DType::kBF16) {
          const uint32_t pair = pack_pair<__nv_bfloat16>(gate[i], gate[i + 1]);
          gate[i] = __uint_as_float(pair << 16U);
          gate[i + 1] = __uint_as_float(pair & 0xFFFF0000U);
        }
        piece.values[half * kPieceColumns / 2 + i] = gate[i];
        piece.values[half * kPieceColumns / 2 + i + 1] = gate[i + 1];
      }
    }
    return piece;
  }

  const Rows& x_;
  const FusionParams& fusion_;
  bool is_aligned_;
  int first_token_;
  int token_;
  int64_t offset_;  // A fused x is a plain matrix, whose offsets are not worth two registers.
};

template <Operand kOperand, class Source>
class InputRow {
 public:
  static constexpr bool kFused = Source::kFused;

  // This reads nothing that the previous kernel writes.
  __device__ __forceinline__ InputRow(const LinearArguments& arguments, const Source& source,
                                      int thread, int threads)
      : source_(source),
        norm_(kFused ? static_cast<const float*>(arguments.params.fusion.norm.weight.data)
                     : nullptr),
        epsilon_(arguments.params.fusion.norm.epsilon),
        inverse_width_(arguments.inverse_width),
        filled_(static_cast<int>((arguments.params.x.width + kPieceColumns - 1) >> 4)),
        pieces_(static_cast<int>(arguments.params.weight.padded_columns >> 4)),
        thread_(thread),
        threads_(threads) {
    static_assert(kPieceColumns == 1 << 4);
    if (norm_ == nullptr || thread >= filled_) return;
    if constexpr (Source::kHoldsWeights) {
      weights_ = read_piece(norm_ + thread * kPieceColumns);
    } else {
      ptx::prefetch_near(norm_ + thread * kPieceColumns);
    }
  }

  __device__ __forceinline__ void select(int token) { source_.select(token); }

  // Whether measure() and quantiser() must come before write().
  __device__ bool is_scaled() const { return kOperand == Operand::kInt8 || norm_ != nullptr; }

  // Returns this warp's statistics. The loop runs backwards so that the thread's first piece, which
  // is usually its only one, is still in registers for write().
  __device__ __forceinline__ RowMeasures measure() {
    float largest[4] = {};
    squares_ = 0;
    int index = thread_;
    while (index + threads_ < pieces_) index += threads_;
#pragma unroll 1
    for (; index >= 0; index -= threads_) {
      piece_ = load(index);
#pragma unroll
      for (int i = 0; i < kPieceColumns; ++i) {
        largest[i % 4] = ptx::max_or_nan(largest[i % 4], fabsf(piece_.values[i]));
      }
    }
    const float peak = ptx::max_or_nan(ptx::max_or_nan(largest[0], largest[1]),
                                       ptx::max_or_nan(largest[2], largest[3]));
    return {kOperand == Operand::kInt8 ? __reduce_max_sync(kWholeWarp, __float_as_int(peak)) : 0,
            kFused ? warp_reduce(squares_, Sum()) : 0};
  }

  // Combines the statistics of the row's warps, of which there are at most 16.
  __device__ __forceinline__ Quantiser quantiser(const RowMeasures* warps, int count) const {
    const RowMeasures own = threadIdx.x % 16 < count ? warps[threadIdx.x % 16] : RowMeasures{};
    int bits = __reduce_max_sync(kWholeWarp, own.peak);
    float gain = 1;
    if (norm_ != nullptr) {
      gain = rsqrtf(fmaf(warp_reduce<16>(own.squares, Sum()), inverse_width_, epsilon_));
      bits = __float_as_int(__int_as_float(bits) * gain) & INT32_MAX;
    }
    if constexpr (kOperand != Operand::kInt8) return {gain};
    const float peak = __int_as_float(max(bits, __float_as_int(kMinMagnitude)));
    // Only the public op promises the reference's very codes, which take slow, exact divisions.
    if constexpr (kFused) {
      const float unit = isfinite(peak) ? peak * (1 / kInt8Peak) : NAN;
      return {__fdividef(gain, unit), unit};
    }
    const float factor = isfinite(peak) ? kInt8Peak / peak : NAN;
    return {factor * gain, 1 / factor};
  }

  // Calls store(i, vector) for the thread's 16-byte vectors of the prepared row.
  template <class Store>
  __device__ __forceinline__ void write(float factor, Store store) {
#pragma unroll 1
    for (int index = thread_; index < pieces_; index += threads_) {
      if (!is_scaled() || index != thread_) piece_ = load(index);
      if constexpr (kOperand == Operand::kInt8) {
        store(index, quantise(piece_, factor));
      } else {
        if constexpr (kFused) {
#pragma unroll
          for (float& value : piece_.values) value *= factor;
        }
        constexpr int kTerms = terms_of(kOperand);
#pragma unroll
        for (int i = 0; i < 2 * kTerms; ++i) {
          store(((index >> 2) * kTerms + i / 2) * 8 + (index & 3) * 2 + i % 2,
                take_term(piece_.values + i % 2 * 8));
        }
      }
    }
  }

 private:
  __device__ __forceinline__ Piece load(int index) {
    if (index >= filled_) return {};
    const bool holds_weights = Source::kHoldsWeights && filled_ <= threads_;
    if (Source::kHoldsWeights && norm_ != nullptr && !holds_weights)
      weights_ = read_piece(norm_ + index * kPieceColumns);
    Piece piece = source_.read(index);
    if (norm_ == nullptr) return piece;
    const Piece weights =
        Source::kHoldsWeights ? weights_ : read_piece(norm_ + index * kPieceColumns);
    float squares[2] = {};
#pragma unroll
    for (int i = 0; i < kPieceColumns; ++i) {
      squares[i % 2] = fmaf(piece.values[i], piece.values[i], squares[i % 2]);
      piece.values[i] *= weights.values[i];
    }
    squares_ += squares[0] + squares[1];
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

  Source source_;
  const float* norm_;
  float epsilon_;
  float inverse_width_;
  float squares_ = 0;
  int filled_;  // The pieces before the padding.
  int pieces_;
  int thread_;
  int threads_;
  // In a kernel that loops over layers, registers with no first value would be live throughout.
  Piece piece_ = {};
  Piece weights_ = {};  // They are loaded only once if the thread has a single piece.
};

}  // namespace trine::cuda
