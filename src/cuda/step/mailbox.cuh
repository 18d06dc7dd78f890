// How the blocks of the persistent kernel pass values to each other, with no barrier among them.
//
// Each result of each layer has a mailbox of its own, which is written once in a step. All start
// filled with kEmpty, a NaN that no arithmetic produces. Every 32-bit word therefore says by itself
// whether it has arrived, so a reader simply loads its words until none is empty, and neither side
// needs a fence.
#pragma once

#include "cuda/attention/lean_parts.cuh"
#include "cuda/linear/activations.cuh"

namespace trine::cuda {

inline constexpr uint32_t kEmpty = 0xFFFFFFFFU;

// A thread reads one piece of a row as two or four vectors of 16 bytes. A warp's 32 pieces are
// stored with their first vectors together, then their second, and so on, so that its loads
// coalesce.
struct Mailbox {
  static constexpr int kWarpColumns = 32 * kPieceColumns;

  template <int kElementBytes>
  __device__ __forceinline__ std::byte* at(int token, unsigned column) const {
    const unsigned byte = column % kPieceColumns * kElementBytes;
    return data + (token * token_bytes + column / kWarpColumns * (kWarpColumns * kElementBytes) +
                   byte / 16 * 512 + column / kPieceColumns % 32 * 16 + byte % 16);
  }

  std::byte* data = nullptr;
  int token_bytes = 0;
};

// Bounds every wait. Past the deadline a thread tells the host, and goes on with what it has, which
// is NaN. So all blocks finish, whichever of them were late.
struct Deadline {
  // `load` returns the largest word that it read.
  template <class Load>
  __device__ __forceinline__ void until_ready(Load load) const {
    constexpr int kTriesForEachLook = 64;
#pragma unroll 1
    for (int tries = 1; load() == kEmpty; ++tries) {
      if (tries % kTriesForEachLook == 0 && ptx::nanoseconds() > time) {
        *gave_up = 1;
        break;
      }
    }
  }

  uint64_t time;
  volatile int* gave_up;  // In the host's memory.
};

// The source of an InputRow. A mailbox holds bf16, or the f32 of the residual stream. The first
// layer has no mailbox, and reads that stream from its tensor.
class MailedPieces {
 public:
  static constexpr bool kFused = true;
  static constexpr bool kHoldsWeights = true;

  __device__ __forceinline__ MailedPieces(const Mailbox& box, const Rows& x, int first_token,
                                          const Deadline& deadline)
      : box_(box),
        x_(x),
        is_f32_(x.dtype == DType::kF32),
        deadline_(deadline),
        first_token_(first_token) {}

  __device__ __forceinline__ void select(int token) { token_ = first_token_ + token; }

  __device__ __forceinline__ Piece read(int index) const {
    if (box_.data == nullptr) {
      return read_piece(static_cast<const float*>(x_.data) + token_ * x_.strides[0] +
                        index * kPieceColumns);
    }
    return is_f32_ ? await<float>(index) : await<__nv_bfloat16>(index);
  }

 private:
  template <class T>
  __device__ __forceinline__ Piece await(int index) const {
    const auto* from =
        reinterpret_cast<const uint4*>(box_.at<sizeof(T)>(token_, index * kPieceColumns));
    uint4 vectors[sizeof(T)];
    deadline_.until_ready([&] {
      uint32_t largest = 0;
#pragma unroll
      for (int v = 0; v < sizeof(T); ++v) vectors[v] = ptx::load_fresh(from + 32 * v);
#pragma unroll
      for (const uint4& vector : vectors) largest = max(largest, largest_word(vector));
      return largest;
    });
    return piece_of<T>(vectors);
  }

  Mailbox box_;
  const Rows& x_;
  bool is_f32_;
  const Deadline& deadline_;
  int first_token_;
  int token_ = 0;
};

// The port of a LeanBlock.
struct MailPort {
  __device__ __forceinline__ const void* input(int seq, int column) const {
    return in.at<2>(seq, column);
  }
  __device__ __forceinline__ void output(int seq, int column, uint2 four) const {
    ptx::store_fresh(out.at<2>(seq, column), four);
  }
  template <class Load>
  __device__ __forceinline__ void until_ready(Load load) const {
    deadline.until_ready(load);
  }

  const Mailbox& in;
  const Mailbox& out;
  const Deadline& deadline;
};

}  // namespace trine::cuda
