// Shares out the preparing of tokens among the blocks of the persistent kernel.
//
// Normally every block prepares every token for itself. Once that takes several passes, it is
// quicker that one block prepares each token, and posts it in a mailbox from which all blocks copy
// it.
#pragma once

#include "cuda/linear/stream_tokens.cuh"
#include "cuda/step/arguments.cuh"

namespace trine::cuda {

template <Operand kOperand>
class TokenRelay {
 public:
  __device__ explicit TokenRelay(const LinearTask& task) : task_(task) {}

  __device__ bool is_used() const { return task_.relay.data != nullptr; }

  // Prepares and posts this block's token, if it has one.
  __device__ __forceinline__ void prepare(int tokens, uint32_t shared,
                                          const Deadline& deadline) const {
    const unsigned token = task_.first_preparer - blockIdx.x;
    if (token >= tokens) return;
    const Poster poster{task_.relay.data + token * task_.relay.token_bytes, units() + token};
    const LinearArguments& arguments = task_.arguments;
    prepare_tokens<kOperand>(
        arguments, MailedPieces(task_.in, arguments.params.x, token, deadline), poster, 1, shared,
        [] {}, [] {});
    sync_stream();  // The next projection overwrites the statistics.
  }

  // Copies all the tokens from the relay to shared memory.
  __device__ __forceinline__ void gather(int tokens, uint32_t shared,
                                         const Deadline& deadline) const {
    constexpr int kBatch = 4;  // Loads in flight.
    const StreamLayout& layout = task_.arguments.plan.stream;
    const int count = tokens * task_.relay.token_bytes / 16;
    const int padding = layout.token_bytes - task_.relay.token_bytes;
    const uint32_t to = shared + layout.activations_at;
    const Divisor by_vectors = task_.by_token_vectors;
    const auto* from = reinterpret_cast<const uint4*>(task_.relay.data);
    const uint32_t* own_unit = units() + threadIdx.x;
    sync_stream();  // The previous epilogue reads the units.
#pragma unroll 1
    for (int first = threadIdx.x; first < count; first += kBatch * kStreamThreads) {
      const bool has_unit = kOperand == Operand::kInt8 && first < tokens;
      uint4 vectors[kBatch] = {};
      uint32_t unit = 0;
      deadline.until_ready([&] {
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          if (first + i * kStreamThreads < count)
            vectors[i] = ptx::load_fresh(from + first + i * kStreamThreads);
        }
        if (has_unit) unit = ptx::load_fresh(own_unit);
        uint32_t largest = unit;
#pragma unroll
        for (const uint4& vector : vectors) largest = max(largest, largest_word(vector));
        return largest;
      });
      if (has_unit) SharedTokens(layout, shared).store_unit(first, __uint_as_float(unit));
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int index = first + i * kStreamThreads;
        const uint4& vector = vectors[i];
        if (index >= count) break;
        *ptx::shared_pointer<uint4>(to + index * 16 + index / by_vectors * padding) = {
            vector.x ^ kFlip, vector.y ^ kFlip, vector.z ^ kFlip, vector.w ^ kFlip};
      }
    }
  }

 private:
  // Four codes of -1 would look like kEmpty. Flipped, only -128 would, which is never a code.
  static constexpr uint32_t kFlip = kOperand == Operand::kInt8 ? 0x7F7F7F7FU : 0;

  struct Poster {
    __device__ __forceinline__ void store(int /*token*/, int index, uint4 vector) const {
      TokenReader::scatter(index, vector, [&](int offset, uint32_t word) {
        ptx::store_fresh(row + offset, word ^ kFlip);
      });
    }
    __device__ __forceinline__ void store_unit(int /*token*/, float value) const {
      ptx::store_fresh(unit, __float_as_uint(value));
    }

    std::byte* row;
    uint32_t* unit;
  };

  // The tokens' dequantisation scales lie before them.
  __device__ uint32_t* units() const {
    return reinterpret_cast<uint32_t*>(task_.relay.data - kRelayUnitBytes);
  }

  const LinearTask& task_;
};

}  // namespace trine::cuda
