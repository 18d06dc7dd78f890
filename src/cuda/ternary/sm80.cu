// The ternary product with mma, transposed: weights on the wide side, tokens on the narrow one.
// Both operands already lie in fragment order, so every load is 16 bytes a lane and in sequence.
// Sums leave through shared memory, which turns them back to rows of tokens.
#include <algorithm>

#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/launch.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/ternary/arguments.cuh"
#include "cuda/ternary/unpack.cuh"

namespace trine::cuda {
namespace {

template <TernaryKernel kKernel, Operand kOperandValue, bool kStepwiseValue>
struct Tiles {
  static constexpr Operand kOperand = kOperandValue;
  static constexpr bool kStepwise = kStepwiseValue;
  static constexpr int kRows = ternary_tile(kKernel, kStepwise).rows;
  static constexpr int kTokens = ternary_tile(kKernel, kStepwise).tokens;
  static constexpr int kRowWarps = kKernel == TernaryKernel::kTiled ? 4 : 1;
  static constexpr int kPanels = kRows / kRowWarps / kPanelRows;  // Of one warp.
  static constexpr int kTokenTiles = kTokens / kTileTokens;
  static constexpr int kVectors = chunk_vectors(kOperand);

  // What a warp hands over: int8 sums stay integers, which add up exactly in any order.
  using Result = std::conditional_t<kStepwise, float, SumOf<kOperand>>;
  using Results = Result[kTokens][kRows + 4];
};

// The tiled kernel's stages, each one chunk of weights and then of activations, counted in vectors.
constexpr int kStages = 3;
template <class Tiles>
constexpr int kWeightVectors = Tiles::kRows / kPanelRows * 32;
template <class Tiles>
constexpr int kStageVectors = kWeightVectors<Tiles> + Tiles::kTokenTiles * Tiles::kVectors * 32;

// A block's corner of the output. Token blocks are innermost, so that neighbours share weights.
struct Corner {
  int row;
  int token;
};

template <class Tiles>
__device__ Corner corner_of(const TernaryPlan& plan) {
  return {static_cast<int>(blockIdx.x / plan.token_blocks * Tiles::kRows),
          static_cast<int>(blockIdx.x % plan.token_blocks * Tiles::kTokens)};
}

template <class Tiles>
struct WarpProduct {
  static constexpr int kPanels = Tiles::kPanels;
  static constexpr int kTokenTiles = Tiles::kTokenTiles;
  static constexpr bool kInt8 = Tiles::kOperand == Operand::kInt8;
  static constexpr int kSteps = kInt8 ? 2 : 4;
  static constexpr int kTerms = Tiles::kVectors / kSteps;
  using Element = ElementOf<Tiles::kOperand>;

  // activations(token tile, vector) gives this lane's operand. `row` is the warp's first.
  template <class Activations>
  __device__ __forceinline__ void add_chunk(const TritPanels& weight, int row, int chunk,
                                            const uint4 (&packed)[kPanels],
                                            Activations activations) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      uint32_t a[kPanels][2][4];
#pragma unroll
      for (int i = 0; i < 2 * kPanels; ++i) {
        const uint32_t words[4] = {packed[i / 2].x, packed[i / 2].y, packed[i / 2].z,
                                   packed[i / 2].w};
        if constexpr (kInt8) {
          unpack_int8(words[2 * step + i % 2], a[i / 2][i % 2]);
        } else {
          unpack_floats<Element>(words[step], i % 2, a[i / 2][i % 2]);
        }
      }
#pragma unroll
      for (int i = 0; i < kTerms * kTokenTiles; ++i) {
        const int tile = i % kTokenTiles;
        const uint4 b = activations(tile, step * kTerms + i / kTokenTiles);
#pragma unroll
        for (int p = 0; p < kPanels; ++p) ptx::mma<Element>(sums[p][tile], a[p][0], b.x, b.y);
#pragma unroll
        for (int p = 0; p < kPanels; ++p) ptx::mma<Element>(sums[p][tile], a[p][1], b.z, b.w);
      }
      if (Tiles::kStepwise && (step + 1) % (kSteps / 2) == 0) {
        scale_sums(weight, row, chunk * kChunkColumns + step * (kChunkColumns / kSteps));
      }
    }
  }

  __device__ __forceinline__ void scale_sums(const TritPanels& weight, int row, int column) {
    const int group =
        min(column / static_cast<int>(weight.group_columns), static_cast<int>(weight.groups) - 1);
    const float* scales = weight.scales + group * weight.padded_rows + threadIdx.x % 32 / 4 +
                          (row < weight.padded_rows ? row : 0);
#pragma unroll
    for (int i = 0; i < 2 * kPanels; ++i) {
      const float scale = __ldg(scales + 8 * i);
#pragma unroll
      for (int j = 0; j < 2 * kTokenTiles; ++j) {
        auto& sum = sums[i / 2][j / 2][i % 2 * 2 + j % 2];
        totals[i / 2][j / 2][i % 2 * 2 + j % 2] += static_cast<float>(sum) * scale;
        sum = 0;
      }
    }
  }

  __device__ __forceinline__ void store(typename Tiles::Results& results, int first_row) const {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int p = 0; p < kPanels; ++p) {
#pragma unroll
      for (int j = 0; j < 4 * kTokenTiles; ++j) {
        auto& to = results[j / 4 * kTileTokens + lane % 4 * 2 + j % 2]
                          [first_row + p * kPanelRows + j % 4 / 2 * 8 + lane / 4];
        if constexpr (Tiles::kStepwise) {
          to = totals[p][j / 4][j % 4];
        } else {
          to = sums[p][j / 4][j % 4];
        }
      }
    }
  }

  SumOf<Tiles::kOperand> sums[kPanels][kTokenTiles][4] = {};
  float totals[kPanels][kTokenTiles][4] = {};
};

// Adds up `parts` results for each output, scales it and writes it.
template <class Tiles>
__device__ void write_results(const TernaryArguments& arguments, Corner corner,
                              const typename Tiles::Results* results, int parts) {
  const TernaryLinearParams& params = arguments.params;
  constexpr int kRowThreads = Tiles::kRows < 128 ? Tiles::kRows : 128;
  const int tokens = min(Tiles::kTokens, static_cast<int>(params.x.count) - corner.token);
  __syncthreads();
  for (int i = threadIdx.x % kRowThreads; i < Tiles::kRows; i += kRowThreads) {
    const int64_t row = corner.row + i;
    if (row >= params.weight.rows) return;
    const float scale =
        (Tiles::kStepwise ? 1 : params.weight.scales[row]) * kTritUnit<Tiles::kOperand>;
    const float bias =
        params.bias.data != nullptr ? load_float(params.bias, row * params.bias.step) : 0;
#pragma unroll 4
    for (int j = threadIdx.x / kRowThreads; j < tokens; j += blockDim.x / kRowThreads) {
      typename Tiles::Result sum = results[0][j][i];
      for (int part = 1; part < parts; ++part) sum += results[part][j][i];
      const float factor = __fmul_rn(scale, arguments.units[corner.token + j]);
      store_float(params.out, params.out.offset(corner.token + j) + row * params.out.step,
                  fmaf(static_cast<float>(sum), factor, bias));
    }
  }
}

// Warp w takes chunks w, w + warps, ..., and keeps the loads of the next few in flight.
template <class Tiles>
__global__ void __launch_bounds__(32 * kMaxStreamWarps,
                                  Tiles::kPanels == 1 && !Tiles::kStepwise ? 4 : 1)
    stream_product(const __grid_constant__ TernaryArguments arguments) {
  constexpr int kAhead = Tiles::kPanels == 1 ? 4 : 2;
  extern __shared__ uint4 shared[];
  const TritPanels& weight = arguments.params.weight;
  const Corner corner = corner_of<Tiles>(arguments.plan);
  const int warp = threadIdx.x / 32;
  const int lane = threadIdx.x % 32;
  const int warps = blockDim.x / 32;
  const int chunks = static_cast<int>(weight.padded_columns / kChunkColumns);
  const int tokens_left = static_cast<int>(arguments.params.x.count) - corner.token - lane / 4;
  const uint4* panels = reinterpret_cast<const uint4*>(weight.data) +
                        int64_t{corner.row / kPanelRows} * chunks * 32 + lane;
  const int64_t tile_vectors = int64_t{chunks} * Tiles::kVectors * 32;
  const uint4* x = arguments.activations + corner.token / kTileTokens * tile_vectors + lane;

  uint4 packed[kAhead][Tiles::kPanels];
  const auto fetch = [&](int slot, int chunk) {
#pragma unroll
    for (int p = 0; p < Tiles::kPanels; ++p) {
      if (chunk < chunks) packed[slot][p] = ptx::load_streaming(panels + (p * chunks + chunk) * 32);
    }
  };
#pragma unroll
  for (int slot = 0; slot < kAhead; ++slot) fetch(slot, warp + slot * warps);
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();

  WarpProduct<Tiles> product;
  for (int first = warp; first < chunks; first += kAhead * warps) {
#pragma unroll
    for (int slot = 0; slot < kAhead; ++slot) {
      const int chunk = first + slot * warps;
      if (chunk >= chunks) break;
      product.add_chunk(weight, corner.row, chunk, packed[slot], [&](int tile, int vector) {
        const uint4* from =
            x + tile * tile_vectors + (int64_t{chunk} * Tiles::kVectors + vector) * 32;
        return tile * kTileTokens < tokens_left ? *from : uint4{};
      });
      fetch(slot, chunk + kAhead * warps);
    }
  }
  auto* results = reinterpret_cast<typename Tiles::Results*>(shared);
  product.store(results[warp], 0);
  write_results<Tiles>(arguments, corner, results, warps);
}

template <class Tiles>
__global__ void __launch_bounds__(32 * Tiles::kRowWarps, 1)
    tiled_product(const __grid_constant__ TernaryArguments arguments) {
  extern __shared__ uint4 shared[];
  const TritPanels& weight = arguments.params.weight;
  const Corner corner = corner_of<Tiles>(arguments.plan);
  const int warp = threadIdx.x / 32;
  const int lane = threadIdx.x % 32;
  const int chunks = static_cast<int>(weight.padded_columns / kChunkColumns);
  const int tokens_left = static_cast<int>(arguments.params.x.count) - corner.token - lane / 4;
  const int row = corner.row + warp * Tiles::kPanels * kPanelRows;
  const uint4* panels =
      reinterpret_cast<const uint4*>(weight.data) + int64_t{row / kPanelRows} * chunks * 32 + lane;
  const int64_t tile_vectors = int64_t{chunks} * Tiles::kVectors * 32;
  const uint4* x = arguments.activations + corner.token / kTileTokens * tile_vectors + lane;

  // Each warp copies its own panels, and every fourth tile of tokens.
  const auto fetch = [&](int chunk) {
    if (chunk < chunks) {
      const uint32_t to =
          ptx::shared_address(shared + chunk % kStages * kStageVectors<Tiles> + lane);
#pragma unroll
      for (int p = 0; p < Tiles::kPanels; ++p) {
        ptx::copy_async(to + (warp * Tiles::kPanels + p) * 512, panels + (p * chunks + chunk) * 32,
                        row < weight.padded_rows);
      }
#pragma unroll
      for (int i = 0; i < Tiles::kTokenTiles / Tiles::kRowWarps * Tiles::kVectors; ++i) {
        const int tile = warp + i / Tiles::kVectors * Tiles::kRowWarps;
        const int vector = i % Tiles::kVectors;
        ptx::copy_async(to + kWeightVectors<Tiles> * 16 + (tile * Tiles::kVectors + vector) * 512,
                        x + tile * tile_vectors + (int64_t{chunk} * Tiles::kVectors + vector) * 32,
                        tile * kTileTokens < tokens_left);
      }
    }
    ptx::commit_copies();
  };
  ptx::wait_for_previous_kernel();
  for (int chunk = 0; chunk < kStages - 1; ++chunk) fetch(chunk);

  WarpProduct<Tiles> product;
  for (int chunk = 0; chunk < chunks; ++chunk) {
    ptx::wait_copies<kStages - 2>();
    __syncthreads();
    fetch(chunk + kStages - 1);
    const uint4* stage = shared + chunk % kStages * kStageVectors<Tiles> + lane;
    uint4 packed[Tiles::kPanels];
#pragma unroll
    for (int p = 0; p < Tiles::kPanels; ++p) packed[p] = stage[(warp * Tiles::kPanels + p) * 32];
    product.add_chunk(weight, row, chunk, packed, [&](int tile, int vector) {
      return stage[kWeightVectors<Tiles> + (tile * Tiles::kVectors + vector) * 32];
    });
  }
  __syncthreads();
  auto* results = reinterpret_cast<typename Tiles::Results*>(shared);
  product.store(*results, row - corner.row);
  write_results<Tiles>(arguments, corner, results, 1);
}

template <Operand kOperand, bool kStepwise>
void launch_product(const Gpu& gpu, const TernaryArguments& arguments) {
  const TernaryPlan& plan = arguments.plan;
  const auto run = [&](auto kernel, size_t shared_bytes) {
    launch(gpu, kernel,
           {static_cast<unsigned>(plan.row_blocks) * plan.token_blocks, 32 * plan.warps,
            static_cast<int>(shared_bytes), true},
           arguments);
  };
  using Few = Tiles<TernaryKernel::kFewTokens, kOperand, kStepwise>;
  using Some = Tiles<TernaryKernel::kSomeTokens, kOperand, kStepwise>;
  using Many = Tiles<TernaryKernel::kTiled, kOperand, kStepwise>;
  switch (plan.kernel) {
    case TernaryKernel::kFewTokens:
      return run(stream_product<Few>, plan.warps * sizeof(typename Few::Results));
    case TernaryKernel::kSomeTokens:
      return run(stream_product<Some>, plan.warps * sizeof(typename Some::Results));
    case TernaryKernel::kTiled:
      return run(tiled_product<Many>, std::max(sizeof(typename Many::Results),
                                               kStages * kStageVectors<Many> * sizeof(uint4)));
  }
}

template <Operand kOperand>
void launch_product(const Gpu& gpu, const TernaryArguments& arguments) {
  if (arguments.plan.stepwise) return launch_product<kOperand, true>(gpu, arguments);
  launch_product<kOperand, false>(gpu, arguments);
}

}  // namespace

void launch_sm80_ternary(const Gpu& gpu, const TernaryArguments& arguments) {
  switch (arguments.plan.operand) {
    case Operand::kInt8: return launch_product<Operand::kInt8>(gpu, arguments);
    case Operand::kF16: return launch_product<Operand::kF16>(gpu, arguments);
    case Operand::kBF16: return launch_product<Operand::kBF16>(gpu, arguments);
    case Operand::kSplitF32: return launch_product<Operand::kSplitF32, true>(gpu, arguments);
  }
}

}  // namespace trine::cuda
