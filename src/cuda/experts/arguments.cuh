// The arguments of the grouped linear kernels. A call is two launches. The first (schedule.cu) cuts
// the groups into tiles of tokens, and prepares the activations. The second computes each of those
// tiles for each tile of its expert's rows, with the device code of the plain linear layer.
#pragma once

#include "cuda/linear/arguments.cuh"
#include "cuda/linear/grouped_plan.h"

namespace trine::cuda {

struct alignas(16) TokenTile {
  __device__ bool is_empty() const { return end == 0; }

  int expert = 0;
  int token = 0;
  int end = 0;  // Of the expert's group.
};

struct GroupedArguments {
  // Work item i is row tile i % row_blocks of token tile i / row_blocks, so that neighbours share
  // their activations, and near neighbours their weights, in L2.
  __device__ __forceinline__ TokenTile tokens_of(int item) const {
    const int index = item / by_row_blocks;
    return index < linear.plan.token_blocks ? tiles[index] : TokenTile();
  }
  __device__ __forceinline__ int row_block_of(int item) const {
    return item - item / by_row_blocks * linear.plan.row_blocks;
  }

  // The arguments of a plain layer with the tile's expert, whose tokens end where its group does.
  // The compiler keeps the few members that differ in registers.
  __device__ __forceinline__ LinearArguments layer_of(const TokenTile& tile) const {
    LinearArguments own = linear;
    own.params.weight = params.weight_from(tile.expert);
    own.params.x.count = tile.end;
    own.params.out.axes = 1;
    own.params.bias.data = nullptr;
    own.params.fusion.accumulate = false;
    return own;
  }

  GroupedLinearParams params;
  LinearArguments linear;
  TokenTile* tiles;  // linear.plan.token_blocks of them, with the empty ones last.
  int tile_tokens;
  Divisor by_tile_tokens, by_row_blocks;
  unsigned* errors;
};

void launch_schedule(const Gpu& gpu, const GroupedArguments& arguments);
void launch_sm80_grouped(const Gpu& gpu, const GroupedArguments& arguments);
void launch_sm90_grouped(const Gpu& gpu, const GroupedArguments& arguments);
void launch_dense_grouped(const Gpu& gpu, const GroupedArguments& arguments);

}  // namespace trine::cuda
