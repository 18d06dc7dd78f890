// The ternary GEMV: a linear layer for up to four tokens, in one launch. Its speed is that at which
// the weights stream from memory.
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
#include "cuda/linear/weights.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/launch.cuh"
#include "cuda/ptx/mma.cuh"

namespace trine::cuda {
namespace {

constexpr int kWarps = StreamLayout::kWarps;
constexpr int kThreads = 32 * kWarps;
constexpr int kRing = StreamLayout::kRingChunks;
static_assert(StreamLayout::kMaxPanels * kPanelRows <= kThreads, "a thread ends one row");

// A position in the block's range of chunks, and the stage of the warp's pipeline that holds it.
struct Cursor {
  __device__ void advance(int chunks) {
    ++index;
    slot = slot + 1 == kRing ? 0 : slot + 1;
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

template <Operand kOperand, bool kStepwise, bool kFused = false>
__global__ void __launch_bounds__(kThreads, 2)
    stream_product(const __grid_constant__ LinearArguments arguments) {
  constexpr int kTerms = terms_of(kOperand);
  constexpr int kSlotBytes = StreamLayout::slot_bytes(kStepwise);
  constexpr int kHalfBytes = chunk_boxes(kOperand) * kBoxBytes / 2;
  using Result = std::conditional_t<kStepwise, float, SumOf<kOperand>>;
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
  const int rows = min((layout.block_panels + (block < layout.longer_blocks)) * kPanelRows,
                       static_cast<int>(weight.rows) - first_row);
  const int begin = warp * layout.warp_chunks;
  const int end = min(begin + layout.warp_chunks, ceil_div(rows, kPanelRows) * chunks);
  const std::byte* ring = shared + warp * layout.ring_bytes;
  const uint8_t* source = weight.data + first_row / kPanelRows * weight.panel_bytes() + lane * 16;

  Cursor next{begin, begin / chunks, begin % chunks, 0};
  Cursor at = next;
  const auto fetch = [&] {
    if (next.index < end) {
      const uint32_t to = ptx::shared_address(ring) + next.slot * kSlotBytes + lane * 16;
      ptx::copy_async(to, source + next.index * kChunkBytes);
      if (kStepwise && lane < 8) {
        ptx::copy_async(to + kChunkBytes,
                        weight.scales +
                            group_of(arguments, 2 * next.chunk + lane / 4) * weight.padded_rows +
                            (first_row + next.panel * kPanelRows + lane % 4 * 4));
      }
      next.advance(chunks);
    }
    ptx::commit_copies();
  };
#pragma unroll 1
  for (int i = 0; i < kRing; ++i) fetch();
  const float scale =
      !kStepwise && threadIdx.x < rows ? __ldg(weight.scales + first_row + threadIdx.x) : 1;
  // The warps that contribute to this thread's output row. The pins make the divisions happen here,
  // while the loads are in flight, and not in the epilogue.
  int first_warp = threadIdx.x / kPanelRows * chunks / layout.warp_chunks;
  int last_warp = ((threadIdx.x / kPanelRows + 1) * chunks - 1) / layout.warp_chunks;
  if constexpr (kTerms == 1) {  // f32 has no registers to spare.
    ptx::pin(first_warp);
    ptx::pin(last_warp);
  }

  prepare_tokens<kOperand, kFused>(arguments, shared + layout.activations_at, units);
  const float bias = bias_of(params, first_row + threadIdx.x);
  __syncthreads();

  const int columns = static_cast<int>(params.x.count) * kTerms;
  const int pairs = (columns + 1) / 2;
  const int column = min(lane % 8, columns - 1);
  const uint32_t activations = ptx::shared_address(shared) + layout.activations_at + lane / 8 * 16 +
                               column / kTerms * layout.token_bytes + column % kTerms * kBoxBytes;
  // [slots, columns, kPanelRows]
  auto* results = reinterpret_cast<Result*>(shared + layout.sums_at);
  SumOf<kOperand> sums[2][4] = {};  // One for each half of a chunk.
  float totals[4] = {};
#pragma unroll 1
  while (at.index < end) {
    ptx::wait_copies<kRing - 1>();
    if constexpr (kStepwise) __syncwarp();
    const std::byte* slot = ring + at.slot * kSlotBytes;
    const uint4 packed = reinterpret_cast<const uint4*>(slot)[lane];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int step = 0; step < kHalfSteps<kOperand>; step += 2) {
        uint32_t a[4];
        uint32_t b[4];
        ptx::load_matrices(b, activations + (2 * at.chunk + half) * kHalfBytes + step * 32);
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          unpack_step<kOperand>(packed, half * kHalfSteps<kOperand> + step + i, a);
          ptx::mma<ElementOf<kOperand>>(sums[half], a, b[2 * i], b[2 * i + 1]);
        }
      }
    }
    if constexpr (kStepwise) {
      const float* scales = reinterpret_cast<const float*>(slot + kChunkBytes) + lane / 4;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        totals[i % 4] += static_cast<float>(sums[i / 4][i % 4]) * scales[i / 2 * 8];
        sums[i / 4][i % 4] = 0;
      }
      __syncwarp();
    }
    fetch();
    const int panel = at.panel;
    at.advance(chunks);
    if (at.chunk != 0 && at.index < end) continue;
    Result* to = results + ((panel + warp) * pairs + lane % 4) * 2 * kPanelRows + lane / 4;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Result result =
          kStepwise ? static_cast<Result>(totals[i]) : static_cast<Result>(sums[0][i] + sums[1][i]);
      if (lane % 4 < pairs) to[i % 2 * kPanelRows + i / 2 * 8] = result;
      totals[i] = 0;
      sums[0][i] = sums[1][i] = 0;
    }
  }

  const int panel = threadIdx.x / kPanelRows;
  __syncthreads();
  if (threadIdx.x >= rows) return;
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
    const float result =
        scaled_result<kOperand>(static_cast<float>(sum), scale, units[token], bias);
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
  if (has_fusion(arguments))
    return launch(gpu, stream_product<Operand::kInt8, false, true>, grid, arguments);
  visit_operand(plan.operand, [&]<Operand kOperand>(OperandTag<kOperand>) {
    constexpr bool kAlwaysStepwise = kOperand == Operand::kSplitF32;
    launch(
        gpu,
        plan.stepwise ? stream_product<kOperand, true> : stream_product<kOperand, kAlwaysStepwise>,
        grid, arguments);
  });
}

}  // namespace trine::cuda
