// A fused kernel as the CPU's interpreter runs it.
//
// Each value is a register of kRegisterLanes floats, and each instruction a vector loop over one,
// so the registers stay in the first-level cache. Lanes run along a row, or across rows when those
// lie closer together. A unit is what is reduced together: one row, or one register's worth of
// rows. A step is one register's worth of a unit. How steps are split into tasks follows from
// shapes alone, so sums have the same bits on any number of threads.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "core/fused_kernel.h"

namespace trine::cpu {

inline constexpr int64_t kRegisterLanes = 512;

struct BlockProgram final : FusedProgram {
  BlockProgram(FusedKernel fused, int thread_count);

  // For any kernel with no more instructions and reductions than these.
  static size_t scratch_bound(int threads, int instructions, int reductions);
  size_t scratch_bytes() const override;
  std::string source() const override;

  // Scratch holds each thread's running totals and registers, and then each split's totals.
  int64_t total_count() const {
    return std::ssize(reductions) * (across_rows ? kRegisterLanes : 1);
  }
  size_t thread_bytes() const;

  FusedKernel kernel;
  std::vector<int> reductions;
  std::vector<std::vector<int>> passes;     // The instructions of each.
  std::vector<std::vector<int>> row_steps;  // The per-row instructions of each phase.
  std::vector<int> register_of;             // For each instruction.
  std::vector<int> total_of;                // For each reduction, its place among them.
  int registers = 0;

  bool across_rows = false;
  bool prefetches = false;  // The data is too large to be in the caches.
  int64_t units = 0;
  int64_t steps = 0;  // Of one unit.
  int64_t splits = 1;
  int64_t split_steps = 0;
  int64_t task_units = 1;
  int threads = 1;
};

}  // namespace trine::cpu
