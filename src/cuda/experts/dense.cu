// The grouped kernels for dense weights, with a block for each work item that the routing could
// need. They read the weights and x in place.
//
// Aligned 16-bit operands of one type go to the tensor cores. As in linear/sm80.cuh the weights are
// mma's A operand, and the four warps divide their rows. A stage of the cp.async pipeline holds 64
// columns of the tile's weight rows and then of its tokens, all swizzled. Any other operands are
// widened to f32 on their way to shared memory, and each thread multiplies 4 rows by 4 tokens.
#include "cuda/device/swizzle.cuh"
#include "cuda/experts/arguments.cuh"
#include "cuda/linear/sums.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/launch.cuh"
#include "cuda/ptx/mma.cuh"

namespace trine::cuda {
namespace {

constexpr int kThreads = 128;

template <class Traits>
constexpr int kStageBytes = (Traits::kRows + Traits::kTokens) * kBoxBytes;
template <class Traits>
constexpr int kStages = (72 << 10) / kStageBytes<Traits>;

// Copies one box of each of kCount rows, of which only `present` exist. A row has `bytes` left.
template <int kCount>
__device__ __forceinline__ void copy_boxes(uint32_t to, const void* from, int64_t stride,
                                           int64_t present, int64_t bytes) {
  const unsigned piece = threadIdx.x % 8;
#pragma unroll
  for (int i = 0; i < kCount; i += kThreads / 8) {
    const unsigned row = i + threadIdx.x / 8;
    ptx::copy_async(to + swizzled<kBoxBytes>(row, piece),
                    static_cast<const std::byte*>(from) + row * stride + piece * 16,
                    row < present && piece * 16 < bytes);
  }
}

template <class Traits>
__device__ __forceinline__ void multiply_stage(uint32_t stage, WarpSums<Traits>& sums) {
  const unsigned lane = threadIdx.x % 32;
  const unsigned warp_row = threadIdx.x / 32 * Traits::kPanels * kPanelRows;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    uint32_t a[2][Traits::kPanels][4];
#pragma unroll
    for (int i = 0; i < 2 * Traits::kPanels; ++i) {
      ptx::load_matrices(a[i % 2][i / 2],
                         stage + swizzled<kBoxBytes>(warp_row + i / 2 * kPanelRows + lane % 16,
                                                     4 * half + i % 2 * 2 + lane / 16));
    }
#pragma unroll
    for (int token = 0; token < Traits::kTokens; token += 8) {
      uint32_t b[4];
      ptx::load_matrices(
          b, stage + swizzled<kBoxBytes>(Traits::kRows + token + lane % 8, 4 * half + lane / 8));
#pragma unroll
      for (int i = 0; i < 2 * Traits::kPanels; ++i) {
        ptx::mma<ElementOf<Traits::kOperand>>(sums.sums[i / 2] + token / 2, a[i % 2][i / 2],
                                              b[i % 2 * 2], b[i % 2 * 2 + 1]);
      }
    }
  }
}

template <class Traits>
__global__ void __launch_bounds__(kThreads)
    dense_product(const __grid_constant__ GroupedArguments arguments) {
  extern __shared__ __align__(128) std::byte shared[];
  ptx::wait_for_previous_kernel();
  const TokenTile tile = arguments.tokens_of(blockIdx.x);
  if (tile.is_empty()) return;
  const LinearArguments linear = arguments.layer_of(tile);
  const PackedLinearParams& params = linear.params;
  const int row = arguments.row_block_of(blockIdx.x) * Traits::kRows;
  const auto boxes = static_cast<int>(ceil_div(linear.row_bytes, int64_t{kBoxBytes}));
  const auto stage = [&](int box) {
    return ptx::shared_address(shared) + box % kStages<Traits> * kStageBytes<Traits>;
  };
  const auto fetch = [&](int box) {
    if (const int64_t byte = int64_t{box} * kBoxBytes; box < boxes) {
      copy_boxes<Traits::kRows>(stage(box), params.weight.data + row * linear.row_bytes + byte,
                                linear.row_bytes, params.weight.rows - row,
                                linear.row_bytes - byte);
      copy_boxes<Traits::kTokens>(stage(box) + Traits::kRows * kBoxBytes,
                                  linear.activations + tile.token * linear.row_stride + byte,
                                  linear.row_stride, tile.end - tile.token,
                                  linear.row_bytes - byte);
    }
    ptx::commit_copies();
  };
#pragma unroll 1
  for (int box = 0; box < kStages<Traits> - 1; ++box) fetch(box);

  WarpSums<Traits> sums(linear);
#pragma unroll 1
  for (int box = 0; box < boxes; ++box) {
    ptx::wait_copies<kStages<Traits> - 2>();
    __syncthreads();
    fetch(box + kStages<Traits> - 1);
    multiply_stage(stage(box), sums);
  }
  WarpOutput<Traits>(params, row + threadIdx.x / 32 * Traits::kPanels * kPanelRows, tile.token)
      .store(
          params, sums, [&](int i) { return (tile.token + i) * params.out.strides[0]; },
          [](int) { return 1.0F; });
}

constexpr int kWideRows = kGroupedTile.rows;
constexpr int kWideTokens = kGroupedTile.tokens;
constexpr int kWideColumns = 32;
static_assert(kWideRows * kWideTokens == kThreads * 4 * 4);

// Widens kWideColumns columns of so many rows of a matrix, of which only `present` exist.
template <int kCount>
__device__ __forceinline__ void widen(const Floats& matrix, int64_t first, int64_t stride,
                                      int64_t present, int64_t columns,
                                      float (&to)[kCount][kWideColumns + 1]) {
  const int column = threadIdx.x % kWideColumns;
  visit_float(matrix.dtype, [&]<class T>(T) {
    const T* from = static_cast<const T*>(matrix.data) + first + column * matrix.step;
#pragma unroll
    for (int i = 0; i < kCount; i += kThreads / kWideColumns) {
      const int row = i + threadIdx.x / kWideColumns;
      to[row][column] =
          row < present && column < columns ? static_cast<float>(from[row * stride]) : 0;
    }
  });
}

__global__ void __launch_bounds__(kThreads)
    wide_product(const __grid_constant__ GroupedArguments arguments) {
  __shared__ float weights[kWideRows][kWideColumns + 1];
  __shared__ float inputs[kWideTokens][kWideColumns + 1];
  ptx::wait_for_previous_kernel();
  const TokenTile tile = arguments.tokens_of(blockIdx.x);
  if (tile.is_empty()) return;
  const Rows& x = arguments.params.layer.x;
  const Rows& out = arguments.params.layer.out;
  const int row = arguments.row_block_of(blockIdx.x) * kWideRows;
  const WeightPanels weight = arguments.params.weight_from(tile.expert, row);
  const auto row_of = [](int i) { return threadIdx.x % 16 + i % 4 * 16; };
  const auto token_of = [](int i) { return threadIdx.x / 16 + i / 4 * 8; };

  float totals[16] = {};
  for (int64_t column = 0; column < x.width; column += kWideColumns) {
    __syncthreads();
    widen({weight.data, arguments.params.dense_type, 1}, column, x.width, weight.rows,
          x.width - column, weights);
    widen({x.data, x.dtype, x.step}, tile.token * x.strides[0] + column * x.step, x.strides[0],
          tile.end - tile.token, x.width - column, inputs);
    __syncthreads();
    // Adding in two levels keeps the rounding error of a long row small.
    float sums[16] = {};
#pragma unroll 8
    for (int k = 0; k < kWideColumns; ++k) {
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        sums[i] = fmaf(weights[row_of(i)][k], inputs[token_of(i)][k], sums[i]);
      }
    }
#pragma unroll
    for (int i = 0; i < 16; ++i) totals[i] += sums[i];
  }
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const int64_t token = tile.token + token_of(i);
    if (token >= tile.end || row_of(i) >= weight.rows) continue;
    store_float(out, token * out.strides[0] + (row + row_of(i)) * out.step, totals[i]);
  }
}

template <Operand kOperand, int kTile>
void launch_tile(const Gpu& gpu, Grid grid, const GroupedArguments& arguments) {
  using Traits =
      LinearTraits<ArithmeticTraits<kDenseBits, kOperand, Scaling::kRows>,
                   kDenseGroupedTiles[kTile].rows, kDenseGroupedTiles[kTile].tokens, 1, 1>;
  grid.shared_bytes = kStages<Traits> * kStageBytes<Traits>;
  launch(gpu, dense_product<Traits>, grid, arguments);
}

}  // namespace

void launch_dense_grouped(const Gpu& gpu, const GroupedArguments& arguments) {
  const LinearPlan& plan = arguments.linear.plan;
  const Grid grid{static_cast<unsigned>(plan.blocks), kThreads, 0, true};
  visit_operand(plan.arithmetic.operand, [&]<Operand kOperand>(OperandTag<kOperand>) {
    if constexpr (kOperand == Operand::kF16 || kOperand == Operand::kBF16) {
      (plan.tile == 0 ? launch_tile<kOperand, 0> : launch_tile<kOperand, 1>)(gpu, grid, arguments);
    } else {
      launch(gpu, wide_product, grid, arguments);
    }
  });
}

}  // namespace trine::cuda
