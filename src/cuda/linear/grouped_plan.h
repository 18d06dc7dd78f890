// Chooses the kernel and the tile of a grouped linear layer. The host never learns the sizes of the
// groups, so it plans for rows that are routed at random, and launches enough for any routing.
#pragma once

#include "core/expert_params.h"
#include "cuda/linear/plan.h"

namespace trine::cuda {

// The one tile of the general kernels: that on mma for packed weights, and that for f32.
inline constexpr LinearTile kGroupedTile{64, 32};
// The tiles for dense 16-bit weights. They add in the same order.
inline constexpr LinearTile kDenseGroupedTiles[] = {{64, 16}, {128, 64}};

// Whether Hopper's grouped kernel is compiled for an entry of kSm90Tiles.
constexpr bool has_grouped_kernel(int rows, int tokens, const Arithmetic& kind) {
  if (kind.operand == Operand::kInt8) {
    return kind.bits == 2 && kind.scaling == Scaling::kRows && (tokens == 16 || rows == 256);
  }
  return kind.operand == Operand::kBF16 &&
         kind.scaling == (kind.bits == 2 ? Scaling::kRows : Scaling::kFolded) &&
         ((rows == 64 && tokens == 16) || (rows == 256 && tokens == 64));
}

// The most tiles of so many tokens that the groups can have between them.
int64_t most_token_tiles(const GroupedLinearParams& params, int tokens);

struct GroupedPlan {
  // Its token_blocks is most_token_tiles(). A dense weight takes the f32 kernel if its operand is
  // kSplitF32.
  LinearPlan linear;
  int tile_tokens = 0;
};

GroupedPlan plan_grouped_linear(const GroupedLinearParams& params, const DeviceFacts& facts);

}  // namespace trine::cuda
