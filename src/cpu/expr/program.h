// The CPU's execution plan for a fused kernel (core/fused_kernel.h), which a vectorised interpreter
// runs, much as NumExpr does.
//
// Each value lives in a virtual register, which is a buffer of floats, and each instruction is a
// SIMD loop over one register. That amortises the dispatch, while the registers still fit in L1.
// The lanes of a register are consecutive elements of one row. If rows are very short, or adjacent
// in memory, each lane belongs to a different row instead (`across_rows`).
//
//   unit   The rows that are reduced together: one row, or up to `lanes` with across_rows.
//   step   One register's worth of a unit's elements.
//   split  A range of one unit's steps that runs as its own task, and gives partial results.
//
// Contiguous f32 needs no register. Instructions read it from an input, or write it to an output,
// where it lies, so that its cache misses overlap with their arithmetic. Consecutive instructions
// also run as one chain (chain-inl.h), within which a value may need no memory at all.
//
// The division into splits depends only on shapes, so a reduction gives the same bits on any number
// of threads.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "core/fused_kernel.h"

namespace trine::cpu {

struct BlockProgram final : FusedProgram {
  BlockProgram(FusedKernel fused, int thread_count);

  // An upper bound on scratch_bytes() for any kernel with at most this many instructions and
  // reductions.
  static size_t scratch_bound(int threads, int instructions, int reductions);
  size_t scratch_bytes() const override;
  std::string source() const override;

  // The number of f64 accumulators (totals) for one unit. Scratch holds each thread's accumulators,
  // the addresses of its values and its registers, followed by the partial results of each split.
  int64_t total_count() const { return std::ssize(reductions) * (across_rows ? lanes : 1); }
  size_t thread_bytes() const;
  // Whether the lanes of a register lie side by side in this operand, as f32.
  bool is_plain(int operand) const;

  FusedKernel kernel;
  int64_t rows;
  int64_t row_length;
  std::vector<int> reductions;
  std::vector<std::vector<int>> passes;     // The instructions of each pass.
  std::vector<std::vector<int>> row_steps;  // The per-row instructions of each phase.
  std::vector<int> register_of;             // Maps an instruction to its register.
  std::vector<int> total_of;                // Maps a reduction's id to its index in `reductions`.
  std::vector<int> home_of;                 // The operand that can hold a value, or -1.
  std::vector<bool> has_one_use;            // Whether a value is read only once, and is not stored.
  int registers = 0;
  int64_t lanes = 0;  // In each register.

  bool across_rows = false;
  bool prefetches = false;  // Set when the data is too large to be in the caches.
  // Set when the outputs are so large that they should bypass the caches. An ordinary store first
  // reads its cache line from memory.
  bool streams = false;
  int64_t units = 0;
  int64_t steps = 0;  // The number of steps in one unit.
  int64_t splits = 1;
  int64_t split_steps = 0;
  int64_t task_units = 1;
  int threads = 1;
};

}  // namespace trine::cpu
