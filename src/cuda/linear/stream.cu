// The GEMV of packed weights: a linear layer for up to four tokens, in one launch. Its speed is
// that at which the weights stream from memory.
//
// A block takes consecutive panels, whose chunks (layout.h) are contiguous in memory. As in
// stream-K, its warps take equal ranges of those chunks regardless of where panels end, so K is
// split wherever N alone would leave warps idle. StreamLayout describes the shared memory.
//
// Each warp first fills a cp.async pipeline of its own with weights. With programmatic dependent
// launch (PDL), that happens while the previous kernel is still running. The block then prepares
// the tokens in shared memory. Each token is one column of mma's B operand, or three for the terms
// of an f32. Warp w leaves its partial sums for panel p in slot p + w of shared memory, and finally
// one thread for each output row adds them up in a fixed order.
#include "cuda/linear/activations.cuh"
#include "cuda/linear/warp_product.cuh"
#include "cuda/ptx/launch.cuh"

namespace trine::cuda {
namespace {

constexpr int kWarps = StreamLayout::kWarps;
constexpr int kThreads = 32 * kWarps;
static_assert(StreamLayout::kMaxPanels * kPanelRows <= kThreads, "a thread ends one row");

// A position in the block's range of chunks, and the stage of the warp's pipeline that holds it.
struct Cursor {
  __device__ void advance(int chunks, int ring_chunks) {
    ++index;
    slot = slot + 1 == ring_chunks ? 0 : slot + 1;
    if (++chunk < chunks) return;
    chunk = 0;
    ++panel;
  }

  int index;
  int panel;
  int chunk;
  int slot;
};

template <Operand kOperand, bool kFused>
__device__ __forceinline__ void prepare_tokens(const LinearArguments& arguments, std::byte* to,
                                               float* units) {
  const int tokens = static_cast<int>(arguments.params.x.count);
  const int warp = threadIdx.x / 32;
  const int shift = tokens > 2 ? 2 : tokens - 1;
  const int threads = kThreads >> shift;
  const int token = threadIdx.x << shift >> 9;
  static_assert(kThreads == 1 << 9 && StreamLayout::kMaxTokens == 4);
  InputRow<kFused> row(arguments, min(token, tokens - 1), threadIdx.x & (threads - 1), threads);
  ptx::prefetch_arguments(arguments);
  ptx::wait_for_previous_kernel();
  Quantiser quantiser;
  if constexpr (kOperand == Operand::kInt8) {
    __shared__ RowMeasures measures[kWarps];
    const RowMeasures own = row.measure();
    // Unless the kernel triggered PDL on entry, it does so only now that x has been read. Otherwise
    // the loads of x would queue behind those of the next layer's weights.
    if constexpr (kFused) ptx::let_next_kernel_start();
    if (threadIdx.x % 32 == 0) measures[warp] = own;
    __syncthreads();
    quantiser = row.quantiser(measures + token * (threads / 32), threads / 32);
    if ((threadIdx.x & (threads - 1)) == 0) units[token] = quantiser.unit;
  }
  if (token >= tokens) return;
  row.template write<kOperand>(quantiser.factor, to + token * arguments.plan.stream.token_bytes);
}

// A warp multiplies one panel by the eight columns of mma, among which the terms of an f32 also
// lie.
template <class Base>
struct StreamTraits : Base {
  static constexpr int kPanels = 1;
  static constexpr int kTokens = 8;
  static constexpr int kTerms = 1;
};

// With two blocks on an SM, one layer loads its weights while the one before it is running. Only
// stepwise integer weights need too many registers for that.
template <class Traits, bool kFused = false>
__global__ void __launch_bounds__(kThreads, Traits::kStepwise&& Traits::kBits > 2 ? 1 : 2)
    stream_product(const __grid_constant__ LinearArguments arguments) {
  constexpr Operand kOperand = Traits::kOperand;
  constexpr int kTerms = terms_of(kOperand);
  constexpr int kRing = StreamLayout::full_ring(Traits::kBits);
  constexpr int kChunkBytes = chunk_bytes(Traits::kBits);
  constexpr bool kReadsEntries = Traits::kStepwise || Traits::kFolded;
  constexpr int kHalfBytes = chunk_boxes(kOperand) * kBoxBytes / 2;
  using Result = typename WarpSums<Traits>::Result;
  extern __shared__ __align__(128) std::byte shared[];
  __shared__ float units[StreamLayout::kMaxTokens];
  // A fused layer normally triggers PDL later, in prepare_tokens. After a short one, though, the
  // next kernel needs all the time that it can get to load its weights.
  if (!kFused || (arguments.plan.stream.warp_chunks <= 4 && !arguments.params.fusion.accumulate)) {
    ptx::let_next_kernel_start();
  }

  const PackedLinearParams& params = arguments.params;
  const WeightPanels& weight = params.weight;
  const StreamLayout& layout = arguments.plan.stream;
  const int warp = threadIdx.x / 32;
  const int lane = threadIdx.x % 32;
  const int chunks = arguments.chunks;
  const int block = blockIdx.x;
  const int first_row =
      (block * layout.block_panels + min(block, layout.longer_blocks)) * kPanelRows;
  const auto rows_of_block = [&](int index) {
    return min((layout.block_panels + (index < layout.longer_blocks)) * kPanelRows,
               static_cast<int>(weight.rows) - first_row);
  };
  const int rows = rows_of_block(block);
  const int begin = warp * layout.warp_chunks;
  const int end = min(begin + layout.warp_chunks, ceil_div(rows, kPanelRows) * chunks);
  const std::byte* ring = shared + warp * layout.ring_bytes;
  const uint8_t* source = weight.data + first_row / kPanelRows * weight.panel_bytes() + lane * 16;

  const int slot_bytes = kReadsEntries ? layout.slot_bytes : kChunkBytes;
  const std::byte* entries = weight.entry(first_row / kPanelRows, 0);
  const int panel_entry_bytes = static_cast<int>(weight.groups) * arguments.entry_bytes;
  // In the usual cases, one running pointer finds the entry of each chunk.
  const bool has_one_entry =
      weight.groups == 1 || (arguments.group_shift == 3 && weight.groups == chunks);

  Cursor next{begin, begin / chunks, begin % chunks, 0};
  Cursor at = next;
  const std::byte* next_entry =
      entries + (weight.groups == 1 ? next.panel : next.index) * arguments.entry_bytes + lane * 16;
  const auto fetch = [&] {
    if (next.index < end) {
      const uint32_t to = ptx::shared_address(ring) + next.slot * slot_bytes + lane * 16;
#pragma unroll
      for (int byte = 0; byte < kChunkBytes; byte += kPlaneBytes) {
        ptx::copy_async(to + byte, source + next.index * kChunkBytes + byte);
      }
      if (kReadsEntries && has_one_entry) {
        if (kChunkBytes + lane * 16 < slot_bytes) ptx::copy_async(to + kChunkBytes, next_entry);
        if (arguments.group_shift == 3 || next.chunk + 1 == chunks)
          next_entry += arguments.entry_bytes;
      } else if constexpr (kReadsEntries) {
        const int first =
            group_of<Traits>(arguments, next.chunk * kChunkSlices) * arguments.entry_bytes;
#pragma unroll
        for (int byte = 0; byte < (Traits::kBits > 2 ? 2 : 1) * kPlaneBytes; byte += kPlaneBytes) {
          if (kChunkBytes + byte + lane * 16 >= slot_bytes) break;
          // The groups of the padding are filled with zeros.
          const int within = first + byte + lane * 16;
          ptx::copy_async(to + kChunkBytes + byte,
                          entries + (next.panel * panel_entry_bytes + within),
                          within < panel_entry_bytes);
        }
      }
      next.advance(chunks, layout.ring_chunks);
    }
    ptx::commit_copies();
    // wait_copies takes a constant, so a half ring pads its count with empty groups.
    if (layout.ring_chunks != kRing) ptx::commit_copies();
  };
#pragma unroll 1
  for (int i = 0; i < layout.ring_chunks; ++i) fetch();
  const float scale = threadIdx.x < rows ? row_scale<Traits>(weight, first_row + threadIdx.x) : 1;
  // The warps that contribute to this thread's output row. The pins make the divisions happen here,
  // while the loads are in flight, and not in the epilogue.
  int first_warp = threadIdx.x / kPanelRows * chunks / layout.warp_chunks;
  int last_warp = ((threadIdx.x / kPanelRows + 1) * chunks - 1) / layout.warp_chunks;
  if constexpr (kTerms == 1 && Traits::kBits < 8) {  // The others have no registers to spare.
    ptx::pin(first_warp);
    ptx::pin(last_warp);
  }

  prepare_tokens<kOperand, kFused>(arguments, shared + layout.activations_at, units);
  // Loading the bias now hides its latency, where there is a register to keep it in.
  float bias = kTerms == 1 ? bias_of(params, first_row + threadIdx.x) : 0;
  __syncthreads();

  const int columns = static_cast<int>(params.x.count) * kTerms;
  const int pairs = (columns + 1) / 2;
  const int column = min(lane % 8, columns - 1);
  const uint32_t activations = ptx::shared_address(shared) + layout.activations_at + lane / 8 * 16 +
                               column / kTerms * layout.token_bytes + column % kTerms * kBoxBytes;
  // [slots, columns, kPanelRows]
  auto* results = reinterpret_cast<Result*>(shared + layout.sums_at);
  // Each half of a chunk has its own accumulators, so that two chains of mma overlap. Scales that
  // last for a chunk need one set.
  WarpSums<Traits> sums[kReadsEntries ? 1 : 2];
  with_group_mask(arguments, sums[0], [&](auto) {
#pragma unroll 1
    while (at.index < end) {
      ptx::wait_copies<kRing - 1>();
      if constexpr (kReadsEntries) __syncwarp();
      const std::byte* slot = ring + at.slot * slot_bytes;
      const auto load_tokens = [&](uint32_t (&b)[4], int step, int) {
        constexpr int kSteps = kHalfSteps<kOperand>;
        ptx::load_matrices(
            b, activations + (2 * at.chunk + step / kSteps) * kHalfBytes + step % kSteps * 32);
      };
      const auto entry_of = [&](int, int slice) {
        return slot + kChunkBytes +
               groups_from<Traits>(arguments, at.chunk, slice) * arguments.entry_bytes;
      };
      sums[0].start_chunk(arguments, at.chunk, at.chunk + 1 == chunks || at.index + 1 == end);
      HalfChunk<Traits::kBits> codes[2][1];
      if constexpr (Traits::kBits == 2) {
        HalfChunk<2>::load_both(slot, kPlaneBytes, codes[0][0], codes[1][0]);
        multiply_half(arguments, codes[0], 0, load_tokens, entry_of, sums[0]);
        multiply_half(arguments, codes[1], 1, load_tokens, entry_of, sums[kReadsEntries ? 0 : 1]);
      } else {
        // Wider codes leave registers for only one half at a time.
        constexpr int kUnrolled = Traits::kStepwise ? 1 : 2;
#pragma unroll kUnrolled
        for (int half = 0; half < 2; ++half) {
          codes[0][0] = HalfChunk<Traits::kBits>::load(slot, kPlaneBytes, half);
          multiply_half(arguments, codes[0], half, load_tokens, entry_of,
                        sums[kReadsEntries ? 0 : half]);
        }
      }
      if constexpr (kReadsEntries) __syncwarp();
      fetch();
      const int panel = at.panel;
      at.advance(chunks, layout.ring_chunks);
      if (at.chunk != 0 && at.index < end) continue;
      Result* to = results + ((panel + warp) * pairs + lane % 4) * 2 * kPanelRows + lane / 4;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        Result result = 0;
#pragma unroll
        for (WarpSums<Traits>& set : sums) {
          result += set.result(0, i);
          set.result(0, i) = 0;
        }
        if (lane % 4 < pairs) to[i % 2 * kPanelRows + i / 2 * 8] = result;
      }
    }
  });

  const int panel = threadIdx.x / kPanelRows;
  __syncthreads();
  // Keeping `rows` through the main loop would spill a register for f32.
  int same_block = block;
  if constexpr (kTerms > 1) ptx::pin(same_block);
  if (threadIdx.x >= rows_of_block(same_block)) return;
  if constexpr (kTerms > 1) bias = bias_of(params, first_row + threadIdx.x);
#pragma unroll 1
  for (int token = 0; token < params.x.count; ++token) {
    Result sum = 0;
#pragma unroll
    for (int term = kTerms - 1; term >= 0; --term) {
      const Result* from =
          results + (token * kTerms + term) * kPanelRows + threadIdx.x % kPanelRows;
#pragma unroll 4
      for (int w = first_warp; w <= last_warp; ++w)
        sum += from[(panel + w) * pairs * 2 * kPanelRows];
    }
    const int64_t offset = params.out.offset(token) + (first_row + threadIdx.x) * params.out.step;
    const float result = scaled_result<Traits>(static_cast<float>(sum), scale, units[token], bias);
    if (kFused && params.fusion.accumulate) {
      add_result(static_cast<float*>(params.out.data) + offset, result);
    } else {
      store_float(params.out, offset, result);
    }
  }
}

}  // namespace

void launch_stream_linear(const Gpu& gpu, const LinearArguments& arguments) {
  const LinearPlan& plan = arguments.plan;
  const Grid grid{static_cast<unsigned>(plan.blocks), kThreads, plan.stream.shared_bytes, true};
  if (has_fusion(arguments)) {
    using Traits = StreamTraits<ArithmeticTraits<2, Operand::kInt8, Scaling::kRows>>;
    return launch(gpu, stream_product<Traits, true>, grid, arguments);
  }
  visit_operand(plan.arithmetic.operand, [&]<Operand kOperand>(OperandTag<kOperand>) {
    visit_arithmetic<kOperand>(plan.arithmetic, [&]<class Base>(Base) {
      // Promoting trits once a chunk costs less than folding them.
      if constexpr (Base::kBits > 2 || !Base::kFolded) {
        launch(gpu, stream_product<StreamTraits<Base>>, grid, arguments);
      }
    });
  });
}

}  // namespace trine::cuda
