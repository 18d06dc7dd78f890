// Maps a fused kernel (core/fused_kernel.h) onto the GPU's threads, from shapes and strides alone.
//
// A thread loads and stores vectors of consecutive elements. The vectors run along a row, or across
// rows if those lie closer together in memory. Work is counted in items: an item is one vector on
// the vectorised side, and one plain index on the other side. A block has row_threads x
// element_threads threads. The threads of a row loop over it, and in each iteration, called a turn,
// every thread takes `unroll` items. A long row that needs only one pass is split among blocks, and
// the last block to finish combines their partial results.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "core/fused_kernel.h"
#include "cuda/runtime/facts.h"

namespace trine::cuda {

// How the elements of an operand's vector lie in memory: contiguous and aligned, all at one address
// (broadcast), or with any stride.
enum class Lanes { kPacked, kSame, kStrided };

// Everything in a plan that the generated source depends on. So that few shapes need a new
// compilation, sizes enter only as powers of two, up to a cap.
struct FusedLayout {
  bool across_rows = false;
  int vector = 1;
  int row_threads = 1;
  int element_threads = 1;
  int unroll = 1;
  // The minimum blocks for each SM in __launch_bounds__, or 0 to leave it to the compiler.
  int resident_blocks = 0;
  bool resident = false;  // The row fits in registers, so it is loaded once for all passes.
  bool ragged = false;    // The last vector of an axis is partly filled.
  bool wide = false;      // Offsets need 64 bits.
  std::vector<Lanes> lanes{};
};

struct FusedGrid {
  int64_t row_items = 0;
  int64_t element_items = 0;
  int64_t row_blocks = 0;
  int64_t splits = 1;
  size_t scratch_bytes = 0;
};

struct FusedPlan {
  FusedLayout layout;
  FusedGrid grid;
};

FusedPlan plan_fused(const FusedKernel& kernel, const DeviceFacts& facts);

// For a kernel that sums its rows (FusedStore::sums_rows). Its blocks all run at once and loop over
// the rows, and each thread keeps the sums of its own columns in registers. Returns the number of
// rows that they work on at a time, or 0 if the registers would not hold them.
int64_t partial_rows(const FusedKernel& kernel, const DeviceFacts& facts);

// Returns enough scratch for any kernel with at most this many reductions.
size_t fused_scratch(int reductions, const DeviceFacts& facts);

}  // namespace trine::cuda
