// The vectorised interpreter that runs fused kernels on the CPU. program.h explains its registers
// and how the work is divided into units, steps and splits.
#include <hwy/cache_control.h>

#include <algorithm>
#include <cmath>

#include "core/arithmetic.h"
#include "cpu/expr/program.h"
#include "cpu/kernels.h"
#include "runtime/parallel.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/expr/interpreter.cc"
#include <hwy/foreach_target.h>

#include "cpu/expr/chain-inl.h"

HWY_BEFORE_NAMESPACE();
namespace trine::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kPrefetchDistance = 512;  // In floats.

template <class Body>
HWY_INLINE void visit_reduction(Op op, const Body& body) {
  if (op == Op::kMax) return body(Largest());
  if (op == Op::kMin) return body(Smallest());
  body(Adding());
}

// Reduces the first `count` lanes of a register. To limit rounding error, at most eight terms are
// added in a row in f32. Those partial sums are added as a tree, and the trees' roots in f64.
template <class Kind>
HWY_INLINE double reduce_register(const float* values, int64_t count) {
  constexpr int64_t kTree = 32 * kLanes;
  double total = Kind::kNeutral;
  const int64_t whole = count / kLanes * kLanes;
  for (int64_t i = 0; i < whole;) {
    const int64_t end = std::min(i + kTree, whole);
    Vector a = splat(Kind::kNeutral), b = a, c = a, d = a;
    for (; i + 4 * kLanes <= end; i += 4 * kLanes) {
      a = Kind::combine(a, load(values + i));
      b = Kind::combine(b, load(values + i + kLanes));
      c = Kind::combine(c, load(values + i + 2 * kLanes));
      d = Kind::combine(d, load(values + i + 3 * kLanes));
    }
    a = Kind::combine(Kind::combine(a, b), Kind::combine(c, d));
    for (; i < end; i += kLanes) a = Kind::combine(a, load(values + i));
    total = Kind::combine(total, Kind::of_lanes(a));
  }
  for (int64_t i = whole; i < count; ++i) total = Kind::combine(total, values[i]);
  return total;
}

// Copies with non-temporal stores, which must be aligned and should fill whole cache lines.
void stream(const float* from, int64_t count, float* to) {
  const auto gap = static_cast<int64_t>((0 - reinterpret_cast<uintptr_t>(to)) % 64 / sizeof(float));
  const int64_t begin = std::min(gap, count);
  const int64_t end = begin + (count - begin) / kLineFloats * kLineFloats;
  std::copy(from, from + begin, to);
  for (int64_t i = begin; i < end; i += kLanes) hn::Stream(load(from + i), kF32, to + i);
  std::copy(from + end, from + count, to + end);
}

// Whether an output replaces an input. Each step must then read all its inputs before it writes.
bool runs_in_place(const FusedKernel& kernel, const FusedBuffers& buffers) {
  const auto address = [&](int operand) {
    const int buffer = kernel.operands[operand].buffer;
    return buffer == FusedOperand::kOffsets ? nullptr : buffers.pointers[buffer];
  };
  for (const Instruction& instruction : kernel.code) {
    if (instruction.op != Op::kLoad) continue;
    for (const FusedStore& store : kernel.stores) {
      if (address(store.operand) == address(instruction.index)) return true;
    }
  }
  return false;
}

// Like visit_float, for every dtype that an argument may have.
template <class Body>
HWY_INLINE void visit_element(DType dtype, const Body& body) {
  if (dtype == DType::kI8) return body(int8_t{});
  if (dtype == DType::kU8) return body(uint8_t{});
  if (dtype == DType::kI32) return body(int32_t{});
  if (dtype == DType::kI64) return body(int64_t{});
  visit_float(dtype, body);
}

int64_t offset_of(int64_t index, const Dims& sizes, const Dims& strides) {
  int64_t offset = 0;
  for (int axis = sizes.size() - 1; axis > 0 && index > 0; --axis) {
    offset += index % sizes[axis] * strides[axis];
    index /= sizes[axis];
  }
  return offset + index * strides[0];
}

// One thread's interpreter: its registers and accumulators, and the position (row_, element_) in
// the iteration space that their first lane corresponds to.
class Machine {
 public:
  Machine(const BlockProgram& program, const FusedBuffers& buffers, bool in_place, int thread)
      : program_(program),
        kernel_(program.kernel),
        buffers_(buffers),
        in_place_(in_place),
        length_(program.row_length),
        width_(program.across_rows ? program.lanes : 1),
        totals_(reinterpret_cast<double*>(buffers.scratch + thread * program.thread_bytes())),
        registers_(
            reinterpret_cast<float*>(buffers.scratch + (thread + 1) * program.thread_bytes()) -
            program.registers * program.lanes),
        values_(reinterpret_cast<float**>(totals_ + program.total_count())) {}

  Machine(const Machine&) = delete;
  Machine& operator=(const Machine&) = delete;
  // Other threads may not see non-temporal stores until they are flushed.
  ~Machine() {
    if (program_.streams) hwy::FlushStream();
  }

  void run_unit(int64_t unit) {
    start(unit);
    for (int pass = 0; pass < kernel_.passes; ++pass) {
      run_pass(pass, 0, program_.steps);
      run_row_steps(pass + 1);
    }
    run_stores(true, rows_);
  }

  void run_split(int64_t unit, int64_t split) {
    start(unit);
    const int64_t first = split * program_.split_steps;
    run_pass(0, first, std::min(first + program_.split_steps, program_.steps));
    std::copy_n(totals_, program_.total_count(), split_totals(unit, split));
  }

  void join_splits(int64_t unit) {
    start(unit);
    for (int64_t split = 0; split < program_.splits; ++split) {
      for (const int id : program_.reductions) {
        add_lanes(id, split_totals(unit, split) + program_.total_of[id] * width_);
      }
    }
    run_row_steps(1);
    run_stores(true, rows_);
  }

 private:
  int home(int id) const { return uses_homes_ ? program_.home_of[id] : -1; }
  float* plain_lanes(int operand) const {
    const FusedOperand& view = kernel_.operands[operand];
    return static_cast<float*>(buffers_.pointers[view.buffer]) +
           offset_of(row_, kernel_.kept, view.kept_strides) +
           offset_of(element_, kernel_.reduced, view.reduced_strides);
  }
  float* value(int id) const { return values_[id]; }
  double* total(int id) const { return totals_ + program_.total_of[id] * width_; }
  double* split_totals(int64_t unit, int64_t split) const {
    return reinterpret_cast<double*>(buffers_.scratch +
                                     program_.threads * program_.thread_bytes()) +
           (unit * program_.splits + split) * program_.total_count();
  }

  void start(int64_t unit) {
    row_ = unit * width_;
    rows_ = std::min(width_, program_.rows - row_);
    element_ = 0;
    for (const int id : program_.reductions) {
      visit_reduction(kernel_.code[id].op, [&]<class Kind>(Kind) HWY_ATTR {
        std::fill_n(total(id), width_, Kind::kNeutral);
      });
    }
    run_row_steps(0);
  }

  // Prefetches the next step's data, so that it arrives while this step is computed.
  template <class T>
  HWY_INLINE void prefetch_after(const T* lanes, int64_t count) const {
    if (!program_.prefetches) return;
    for (int64_t i = count; i < 2 * count; i += 64 / sizeof(T)) __builtin_prefetch(lanes + i);
  }

  // Splits the first `count` lanes into runs that have a constant stride in the operand's memory,
  // and calls body(offset, stride, first lane, lanes) for each.
  template <class Body>
  void for_runs(const FusedOperand& operand, int64_t count, const Body& body) const {
    const bool across = program_.across_rows;
    const Dims& sizes = across ? kernel_.kept : kernel_.reduced;
    const Dims& strides = across ? operand.kept_strides : operand.reduced_strides;
    const int64_t base = across ? offset_of(element_, kernel_.reduced, operand.reduced_strides)
                                : offset_of(row_, kernel_.kept, operand.kept_strides);
    const int last = sizes.size() - 1;
    for (int64_t lane = 0, run = 0; lane < count; lane += run) {
      const int64_t index = (across ? row_ : element_) + lane;
      run = last == 0 || count == 1 ? count
                                    : std::min(count - lane, sizes[last] - index % sizes[last]);
      body(base + offset_of(index, sizes, strides), strides[last], lane, run);
    }
  }

  void read_operand(const FusedOperand& operand, int64_t count, float* to) const {
    if (operand.buffer == FusedOperand::kOffsets) {
      return for_runs(operand, count,
                      [to](int64_t offset, int64_t step, int64_t lane, int64_t run) HWY_ATTR {
                        for (int i = 0; i < run; ++i)
                          to[lane + i] = static_cast<float>(int(offset) + i * int(step));
                      });
    }
    visit_element(operand.dtype, [&]<class T>(T) HWY_ATTR {
      for_runs(operand, count,
               [&](int64_t offset, int64_t step, int64_t lane, int64_t run) HWY_ATTR {
                 const T* from = static_cast<const T*>(buffers_.pointers[operand.buffer]) + offset;
                 if (step == 0) {
                   std::fill_n(to + lane, run, static_cast<float>(*from));
                 } else if constexpr (std::is_integral_v<T>) {
                   for (int64_t i = 0; i < run; ++i)
                     to[lane + i] = static_cast<float>(from[i * step]);
                 } else {
                   convert(from, step, run, to + lane, 1);
                 }
                 if (step == 1) prefetch_after(from, run);
               });
    });
  }

  void write_operand(const float* from, int64_t count, const FusedOperand& operand) const {
    const auto write_as = [&]<class T>(T) HWY_ATTR {
      for_runs(operand, count,
               [&](int64_t offset, int64_t step, int64_t lane, int64_t run) HWY_ATTR {
                 T* to = static_cast<T*>(buffers_.pointers[operand.buffer]) + offset;
                 if constexpr (std::is_integral_v<T>) {
                   for (int64_t i = 0; i < run; ++i) to[i * step] = static_cast<T>(from[lane + i]);
                 } else {
                   convert(from + lane, 1, run, to, step);
                 }
                 if (step == 1) prefetch_after(to, run);
               });
    };
    if (operand.dtype == DType::kI32) return write_as(int32_t{});
    visit_float(operand.dtype, write_as);
  }

  // An instruction with inputs only joins the chain, which must run before its value is read.
  HWY_INLINE void evaluate(int id, int64_t count) {
    const Instruction& instruction = kernel_.code[id];
    const bool is_home = home(id) >= 0;
    float* to = values_[id] =
        is_home ? plain_lanes(home(id)) : registers_ + program_.register_of[id] * program_.lanes;
    if (is_home && program_.prefetches) chain_.prefetch(to + kPrefetchDistance);
    if (arity_of(instruction.op) > 0 && !is_reduction(instruction.op)) {
      const auto [a, b, c] = instruction.inputs;
      if (chain_.is_full()) chain_.run(count);
      chain_.add(instruction, {value(a), value(b), value(c)}, to, program_.has_one_use[a]);
    } else if (!is_home) {
      chain_.run(count);  // It may still read this register.
      fill(id, count);
    }
  }

  void fill(int id, int64_t count) const {
    const Instruction& instruction = kernel_.code[id];
    float* to = value(id);
    // Whatever lay past the last lane might be subnormal, which some processors are very slow at.
    store(splat(1), to + (count - 1) / kLanes * kLanes);
    if (instruction.op == Op::kLoad) {
      read_operand(kernel_.operands[instruction.index], count, to);
    } else if (instruction.op == Op::kConstant) {
      std::fill_n(to, count, instruction.constant);
    } else if (instruction.op == Op::kArgument) {
      std::fill_n(to, count, buffers_.numbers[instruction.index]);
    } else {
      const double divisor = instruction.op == Op::kMean ? static_cast<double>(length_) : 1;
      for (int64_t i = 0; i < count; ++i) to[i] = static_cast<float>(total(id)[i] / divisor);
    }
  }

  void run_row_steps(int phase) {
    const bool meets_elements = !program_.across_rows && phase < kernel_.passes;
    for (const int id : program_.row_steps[phase]) {
      evaluate(id, rows_);
      chain_.run(rows_);
      if (meets_elements)
        std::fill_n(value(id), std::min(round_up(length_, kLanes), program_.lanes), *value(id));
    }
  }

  template <class T>
  void add_lanes(int id, const T* values) {
    visit_reduction(kernel_.code[id].op, [&]<class Kind>(Kind) HWY_ATTR {
      double* to = total(id);
      for (int64_t i = 0; i < rows_; ++i) to[i] = Kind::combine(to[i], values[i]);
    });
  }

  void feed(int id, int64_t count) {
    const int input = kernel_.code[id].inputs[0];
    const float* values = value(input);
    if (!program_.across_rows && count % kLanes == 0 && chain_.ends_in(values)) {
      // The reduction's own register is free until the pass ends.
      float* const folded = registers_ + program_.register_of[id] * program_.lanes;
      count =
          chain_.run_and_fold(kernel_.code[id], values, program_.has_one_use[input], count, folded);
      values = folded;
    } else {
      chain_.run(count);
    }
    if (program_.across_rows) return add_lanes(id, values);
    visit_reduction(kernel_.code[id].op, [&]<class Kind>(Kind) HWY_ATTR {
      *total(id) = Kind::combine(*total(id), reduce_register<Kind>(values, count));
    });
  }

  void run_pass(int pass, int64_t first_step, int64_t end_step) {
    constexpr int64_t kWorthTwoDispatches = 256;
    for (int64_t step = first_step; step < end_step; ++step) {
      if (program_.across_rows) {
        run_lanes(pass, step, rows_);
        continue;
      }
      const int64_t first = step * program_.lanes;
      const int64_t count = std::min(program_.lanes, length_ - first);
      const int64_t ragged = count >= kWorthTwoDispatches ? count % kLanes : 0;
      run_lanes(pass, first, count - ragged);
      if (ragged > 0) run_lanes(pass, first + count - ragged, ragged);
    }
    element_ = 0;
    uses_homes_ = false;
  }

  void run_lanes(int pass, int64_t element, int64_t count) {
    element_ = element;
    // Instructions work on whole vectors, which must not reach past the end of a tensor's row.
    uses_homes_ = !in_place_ && count % kLanes == 0;
    for (const int id : program_.passes[pass]) {
      if (is_reduction(kernel_.code[id].op)) {
        feed(id, count);
      } else {
        evaluate(id, count);
      }
    }
    chain_.run(count);
    if (pass + 1 == kernel_.passes) run_stores(false, count);
  }

  void run_stores(bool per_row, int64_t count) {
    for (const FusedStore& result : kernel_.stores) {
      if (result.per_row != per_row || home(result.value) == result.operand) continue;
      if (program_.streams && !in_place_ && !per_row && program_.is_plain(result.operand)) {
        stream(value(result.value), count, plain_lanes(result.operand));
        continue;
      }
      write_operand(value(result.value), count, kernel_.operands[result.operand]);
    }
  }

  const BlockProgram& program_;
  const FusedKernel& kernel_;
  const FusedBuffers& buffers_;
  const bool in_place_;
  bool uses_homes_ = false;  // In the current step.
  const int64_t length_;
  const int64_t width_;  // The most rows in a unit.
  double* const totals_;
  float* const registers_;
  float** const values_;  // Where each instruction last put its value.
  int64_t row_ = 0;
  int64_t rows_ = 0;
  int64_t element_ = 0;
  Chain chain_;
};

}  // namespace

void interpret(const BlockProgram& program, const FusedBuffers& buffers) {
  const bool in_place = runs_in_place(program.kernel, buffers);
  if (program.splits == 1) {
    parallel_for(program.threads, ceil_div(program.units, program.task_units),
                 [&](int64_t task, int thread) HWY_ATTR {
                   Machine machine(program, buffers, in_place, thread);
                   const int64_t end = std::min((task + 1) * program.task_units, program.units);
                   for (int64_t unit = task * program.task_units; unit < end; ++unit)
                     machine.run_unit(unit);
                 });
    return;
  }
  parallel_for(program.threads, program.units * program.splits,
               [&](int64_t task, int thread) HWY_ATTR {
                 Machine(program, buffers, in_place, thread)
                     .run_split(task / program.splits, task % program.splits);
               });
  if (program.reductions.empty()) return;
  for (int64_t unit = 0; unit < program.units; ++unit)
    Machine(program, buffers, in_place, 0).join_splits(unit);
}

}  // namespace trine::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace trine::cpu {

void run_fused(const Cpu& cpu, const BlockProgram& program, const FusedBuffers& buffers) {
  TRINE_FOR_TARGET(cpu, interpret)(program, buffers);
}

}  // namespace trine::cpu
#endif
