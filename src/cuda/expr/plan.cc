#include "cuda/expr/plan.h"

#include <algorithm>
#include <bit>
#include <cstdlib>

#include "core/arithmetic.h"
#include "core/fail.h"
#include "core/floats.h"

namespace trine::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kMaxVector = 8;
// The blocks for each SM when rows are split. Vectorising across rows gets fewer, because each
// block then writes a whole tile of partial results.
constexpr int kBlocksAlongRows = 32;
constexpr int kBlocksAcrossRows = 2;
constexpr int kThreadsAcrossRows = 512;
constexpr int kMaxSplitRowThreads = 32;
// The threads on each SM in a kernel that sums its rows, which leaves them 128 registers each.
constexpr int kThreadsSummingRows = 512;

int power_of_two(int64_t count, int most) {
  return static_cast<int>(std::bit_ceil<uint64_t>(std::clamp<int64_t>(count, 1, most)));
}

Lanes lanes_of(const FusedOperand& operand, bool across_rows) {
  const Dims& strides = across_rows ? operand.kept_strides : operand.reduced_strides;
  const int64_t step = strides[strides.size() - 1];
  if (step == 0) return Lanes::kSame;
  const auto misaligns = [&](int64_t stride) { return stride * size_of(operand.dtype) % 16 != 0; };
  // A step of 1 counts as a misaligning stride itself, so it must be the only one.
  const auto count = std::ranges::count_if(operand.kept_strides, misaligns) +
                     std::ranges::count_if(operand.reduced_strides, misaligns);
  return step == 1 && operand.aligned && count == 1 ? Lanes::kPacked : Lanes::kStrided;
}

bool needs_wide_offsets(const FusedKernel& kernel) {
  constexpr int64_t kLimit = int64_t{1} << 30;
  const auto reach = [](const Dims& sizes, const Dims& strides) {
    int64_t sum = 0;
    for (int axis = 0; axis < sizes.size(); ++axis) sum += sizes[axis] * std::abs(strides[axis]);
    return sum;
  };
  return kernel.rows() > kLimit || kernel.row_length() > kLimit ||
         std::ranges::any_of(kernel.operands, [&](const FusedOperand& operand) {
           return reach(kernel.kept, operand.kept_strides) > kLimit ||
                  reach(kernel.reduced, operand.reduced_strides) > kLimit;
         });
}

void choose_vectors(const FusedKernel& kernel, FusedLayout& layout) {
  for (const FusedOperand& operand : kernel.operands) {
    layout.lanes.push_back(lanes_of(operand, layout.across_rows));
    if (layout.lanes.back() == Lanes::kPacked) {
      const bool is_half = is_float(operand.dtype) && size_of(operand.dtype) == 2;
      layout.vector = std::max(layout.vector, is_half ? kMaxVector : 4);
    }
  }
}

int64_t element_loads(const FusedKernel& kernel) {
  return std::ranges::count_if(kernel.code, [](const Instruction& instruction) {
    return instruction.op == Op::kLoad && !instruction.per_row;
  });
}

// Unrolls enough to keep several loads in flight in each thread, unless the code is already long.
int unroll_for(const FusedKernel& kernel, const FusedLayout& layout) {
  constexpr size_t kLongCode = 128;
  if (kernel.code.size() > kLongCode) return 1;
  return power_of_two((layout.vector == 1 ? 8 : 4) / std::max<int64_t>(element_loads(kernel), 1),
                      8);
}

void choose_threads(const FusedKernel& kernel, const FusedGrid& grid, FusedLayout& layout) {
  layout.unroll = unroll_for(kernel, layout);
  if (layout.across_rows) {
    // Without this bound, the compiler saves registers by keeping fewer loads in flight.
    layout.resident_blocks = kBlocksAcrossRows;
    layout.element_threads =
        power_of_two(grid.element_items / layout.unroll,
                     kThreadsAcrossRows / power_of_two(grid.row_items, kMaxSplitRowThreads));
  } else if (kernel.reductions().empty()) {
    layout.element_threads = kThreads;
    // The same bound. Without it, the third load of a turn waits for the first two.
    if (element_loads(kernel) > 2) layout.resident_blocks = 1;
  } else {
    // Aim for 16 elements in each thread. The longest rows that still stay in registers have 32.
    const int items = power_of_two(grid.element_items, 1 << 20);
    const int most = kernel.passes > 1 ? 1024 : kThreads;
    layout.element_threads = std::clamp(items * layout.vector / 16, std::min(items, 16), most);
    const int turns = items / layout.element_threads;
    layout.resident = turns <= (kernel.passes > 1 ? 32 / layout.vector : layout.unroll);
    if (layout.resident) layout.unroll = turns;
  }
  layout.row_threads =
      std::max((layout.across_rows ? kThreadsAcrossRows : kThreads) / layout.element_threads, 1);
}

void split_rows(const FusedKernel& kernel, const FusedLayout& layout, const DeviceFacts& facts,
                FusedGrid& grid) {
  const int64_t turn = int64_t{layout.element_threads} * layout.unroll;
  const int64_t turns = std::max<int64_t>(ceil_div(grid.element_items, turn), 1);
  const int64_t reductions = std::ssize(kernel.reductions());
  grid.row_blocks = ceil_div(grid.row_items, layout.row_threads);
  if (grid.row_blocks > kMaxBlocks) {
    fail("on the GPU a reduction over rows of ", kernel.row_length(), " elements has at most ",
         kMaxBlocks * layout.row_threads, " rows, got ", kernel.rows());
  }
  int64_t most = 1;
  if (reductions == 0) {
    most = kMaxBlocks;
  } else if (kernel.passes == 1 && grid.row_blocks <= kCounters &&
             layout.row_threads <= (layout.across_rows ? kMaxSplitRowThreads : 1)) {
    most = facts.multiprocessors * (layout.across_rows ? kBlocksAcrossRows : kBlocksAlongRows) /
           grid.row_blocks;
  }
  grid.splits = ceil_div(turns, ceil_div(turns, std::max<int64_t>(most, 1)));
  if (grid.splits > 1) {
    grid.scratch_bytes = grid.row_blocks * grid.splits * reductions * layout.row_threads *
                         (layout.across_rows ? layout.vector : 1) * sizeof(float);
  }
}

}  // namespace

FusedPlan plan_fused(const FusedKernel& kernel, const DeviceFacts& facts) {
  FusedLayout layout{.across_rows = kernel.kept_is_inner, .wide = needs_wide_offsets(kernel)};
  choose_vectors(kernel, layout);
  FusedGrid grid{.row_items = kernel.rows(), .element_items = kernel.row_length()};
  const Dims& sizes = layout.across_rows ? kernel.kept : kernel.reduced;
  if (const int64_t last = sizes[sizes.size() - 1]; last > 0) {
    int64_t& items = layout.across_rows ? grid.row_items : grid.element_items;
    items = items / last * ceil_div(last, layout.vector);
    layout.ragged = last % layout.vector != 0;
  }
  choose_threads(kernel, grid, layout);
  split_rows(kernel, layout, facts, grid);
  if (kernel.partial_rows > 0) {
    grid.row_blocks = kernel.partial_rows / layout.row_threads;
    layout.resident_blocks = static_cast<int>(grid.row_blocks / facts.multiprocessors);
  }
  return {layout, grid};
}

int64_t partial_rows(const FusedKernel& kernel, const DeviceFacts& facts) {
  constexpr int64_t kMostSums = 32;  // In one thread.
  const FusedLayout layout = plan_fused(kernel, facts).layout;
  const int64_t sums = std::ranges::count(kernel.stores, true, &FusedStore::sums_rows);
  if (!layout.resident || sums * layout.unroll * layout.vector > kMostSums) return 0;
  const int blocks = kThreadsSummingRows / (layout.row_threads * layout.element_threads);
  return int64_t{facts.multiprocessors} * blocks * layout.row_threads;
}

size_t fused_scratch(int reductions, const DeviceFacts& facts) {
  constexpr int kFloats =
      std::max(kBlocksAlongRows, kBlocksAcrossRows * kMaxSplitRowThreads * kMaxVector);
  return sizeof(float) * kFloats * facts.multiprocessors * reductions;
}

}  // namespace trine::cuda
