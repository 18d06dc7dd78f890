// How a block of the GEMV (stream.cuh) turns its partial sums into results.
#pragma once

#include "cuda/linear/stream.cuh"

namespace trine::cuda {

// The epilogue of one thread, which ends one row for some of the tokens. It falls to the last
// warps, since the first have the most to prepare. Under a gate, the two halves of a warp have the
// same rows of the two halves of the matrix.
template <class Traits>
class StreamOutput {
 public:
  // Loads the row's scale early, so that its latency passes behind the product.
  __device__ __forceinline__ StreamOutput(const LinearArguments& arguments,
                                          const BlockPanels& panels, int tokens) {
    const StreamLayout& layout = arguments.plan.stream;
    if (first_token(layout) >= tokens) return;
    const unsigned place = thread() & ((1 << layout.row_shift) - 1);
    const int half = place / kPanelRows & layout.gated;
    const int panel = place / kPanelRows >> layout.gated;
    row_ = (half * layout.panels + panels.first + panel) * kPanelRows + place % kPanelRows;
    if (panel >= panels.count || row_ >= static_cast<int>(arguments.params.weight.rows)) return;
    const int first = panel * arguments.chunks / arguments.by_warp_chunks;
    const int last = ((panel + 1) * arguments.chunks - 1) / arguments.by_warp_chunks;
    slots_ = (sums_at(layout, half, panel, first) + place % kPanelRows * sizeof(float)) << 8 |
             last - first + 1;
    scale_ = row_scale<Traits>(arguments.params.weight, row_);
    ptx::pin(slots_);
  }

  __device__ __forceinline__ void load_bias(const PackedLinearParams& params) {
    if (has_row()) bias_ = bias_of(params, row_);
  }

  static __device__ int first_token(const StreamLayout& layout) {
    return thread() >> layout.row_shift;
  }
  __device__ int row() const { return row_; }
  __device__ bool has_row() const { return slots_ != 0; }

  // Waits for the block's partial sums. Whole warps then call emit(token, result, is_valid).
  template <class Emit>
  __device__ __forceinline__ void finish(const LinearArguments& arguments, uint32_t shared,
                                         int tokens, Emit emit) const {
    using Result = typename WarpSums<Traits>::Result;
    constexpr int kTerms = terms_of(Traits::kOperand);
    const StreamLayout& layout = arguments.plan.stream;
    const bool has_rows = __any_sync(kWholeWarp, has_row());
    const int column_bytes = layout.column_bytes;
    const int step = kStreamThreads >> layout.row_shift;
    const bool is_gated = Traits::kFuses && layout.gated != 0;
    const Gate gate = layout.gate;
    const bool rounds = arguments.params.out.dtype == DType::kBF16;
    const bool is_valid = has_row() && (!is_gated || threadIdx.x % 32 < kPanelRows);
    const auto& statistics = *ptx::shared_pointer<StreamStatistics>(shared);
    int token = first_token(layout);
    uint32_t slots = shared + (slots_ >> 8) + token * kTerms * column_bytes;
    ptx::pin(slots);
    sync_stream();
    if (!has_rows) return;
#pragma unroll 1
    do {
      const float unit = statistics.units[token];
      Result sum = 0;
#pragma unroll
      for (int term = kTerms - 1; term >= 0; --term) {
        const Result* from = ptx::shared_pointer<Result>(slots + term * column_bytes);
        constexpr int kBatch = 8;  // Loads in flight.
        int left = slots_ & 0xFF;
#pragma unroll 1
        do {
          Result parts[kBatch];
#pragma unroll
          for (int i = 0; i < kBatch; ++i) parts[i] = i < left ? from[i * kPanelRows] : 0;
          sum += ((parts[0] + parts[1]) + (parts[2] + parts[3])) +
                 ((parts[4] + parts[5]) + (parts[6] + parts[7]));
          from += kBatch * kPanelRows;
          left -= kBatch;
        } while (left > 0);
      }
      float result[1] = {scaled_result<Traits>(static_cast<float>(sum), scale_, unit, bias_)};
      if (is_gated) {
        // The gate sees the values that a prologue would have read from the output.
        if (rounds) result[0] = __uint_as_float(pack_pair<__nv_bfloat16>(0, result[0]));
        apply_gate(gate, result, {__shfl_xor_sync(kWholeWarp, result[0], kPanelRows)});
      }
      emit(token, result[0], is_valid);
      token += step;
      slots += step * kTerms * column_bytes;
    } while (token < tokens);
  }

 private:
  static __device__ unsigned thread() { return ptx::thread_index() ^ (kStreamThreads - 32); }

  int row_ = 0;
  int slots_ = 0;  // The offset of the first partial sum, and in the low byte their number.
  float scale_ = 0;
  float bias_ = 0;
};

}  // namespace trine::cuda
