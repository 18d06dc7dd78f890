// How a block of the GEMV (stream.cuh) prepares its tokens in shared memory, and reads them back.
#pragma once

#include "cuda/linear/activations.cuh"
#include "cuda/ptx/barrier.cuh"

namespace trine::cuda {

inline constexpr int kStreamThreads = 32 * StreamLayout::kWarps;
static_assert(StreamLayout::kMaxPanels * kPanelRows <= kStreamThreads, "a thread ends one row");

// The block may have other warps, which take no part.
__device__ __forceinline__ void sync_stream() { ptx::sync_threads(0, kStreamThreads); }

// With branches on this, and not on threadIdx, the compiler keeps to its uniform registers.
__device__ __forceinline__ int own_warp() { return uniform(ptx::thread_index() / 32); }

// What the warps that prepare the tokens tell each other, and the epilogue.
struct StreamStatistics {
  RowMeasures measures[2][StreamLayout::kWarps];
  float units[StreamLayout::kMaxTokens];
};
static_assert(sizeof(StreamStatistics) <= StreamLayout::kStatisticsBytes);

// Loads B fragments. ldmatrix would take four cycles of shared memory, however few columns hold
// tokens. So each 64 bytes of a token are stored transposed, as 4 x 4 words. A lane then finds its
// four registers side by side, and lanes with no token load nothing.
class TokenReader {
 public:
  // Calls put(offset, word) for the four words of a token's 16-byte vector number `index`.
  template <class Put>
  static __device__ __forceinline__ void scatter(int index, uint4 vector, Put put) {
    const int first = (index >> 2) * 64 + (index & 3) * 4;
    put(first, vector.x);
    put(first + 16, vector.y);
    put(first + 32, vector.z);
    put(first + 48, vector.w);
  }

  __device__ explicit TokenReader(bool has_token) : has_token_(has_token) {}

  // Consecutive loads should alternate `turn` between 0 and 1.
  __device__ __forceinline__ void load(uint32_t (&b)[4], uint32_t address, int turn) {
    if (has_token_) latest_[turn] = *ptx::shared_pointer<uint4>(address);
    memcpy(b, &latest_[turn], sizeof(b));
  }

 private:
  bool has_token_;
  uint4 latest_[2] = {};  // An idle lane keeps its zeros, which need not be set again.
};

// Where prepare_tokens leaves the tokens for the block's own product.
class SharedTokens {
 public:
  __device__ SharedTokens(const StreamLayout& layout, uint32_t shared)
      : shared_(shared), first_(shared + layout.activations_at), token_bytes_(layout.token_bytes) {}

  __device__ __forceinline__ void store(int token, int index, uint4 vector) const {
    TokenReader::scatter(index, vector, [&](int offset, uint32_t word) {
      *ptx::shared_pointer<uint32_t>(first_ + token * token_bytes_ + offset) = word;
    });
  }
  __device__ __forceinline__ void store_unit(int token, float unit) const {
    ptx::shared_pointer<StreamStatistics>(shared_)->units[token] = unit;
  }

 private:
  uint32_t shared_;
  uint32_t first_;
  int token_bytes_;
};

// Prepares the tokens, as many at a time as there are warps for. It calls
// before_reading() ahead of its first read of x, and after_reading() once it has that.
template <Operand kOperand, class Source, class Sink, class Before, class After>
__device__ __forceinline__ void prepare_tokens(const LinearArguments& arguments,
                                               const Source& source, const Sink& sink, int tokens,
                                               uint32_t shared, Before before_reading,
                                               After after_reading) {
  const StreamLayout& layout = arguments.plan.stream;
  const int warps = layout.row_warps;
  const int at_once = StreamLayout::kWarps / arguments.by_row_warps;
  const int team = own_warp() / arguments.by_row_warps;
  const int own_tokens = team < at_once ? tokens - team : 0;
  const int thread = threadIdx.x - team * warps * 32;
  // A thread with no token loads no weights.
  InputRow<kOperand, Source> row(arguments, source, own_tokens > 0 ? thread : INT32_MAX,
                                 32 * warps);
  auto& statistics = *ptx::shared_pointer<StreamStatistics>(shared);
  row.select(team);
  before_reading();
#pragma unroll 1
  for (int first = 0, turn = 0; true; turn ^= 1) {
    const bool has_token = first < own_tokens;
    Quantiser quantiser;
    if (row.is_scaled()) {
      if (has_token) {
        const RowMeasures own = row.measure();
        if (threadIdx.x % 32 == 0) statistics.measures[turn][threadIdx.x / 32] = own;
      }
      after_reading();
      sync_stream();
      if (has_token) quantiser = row.quantiser(statistics.measures[turn] + team * warps, warps);
    }
    if (has_token) {
      row.write(quantiser.factor,
                [&](int index, uint4 vector) { sink.store(first + team, index, vector); });
      if (kOperand == Operand::kInt8 && thread == 0) sink.store_unit(first + team, quantiser.unit);
    }
    first += at_once;
    if (first >= tokens) break;
    row.select(first + team);
  }
  if (!row.is_scaled()) after_reading();
}

}  // namespace trine::cuda
