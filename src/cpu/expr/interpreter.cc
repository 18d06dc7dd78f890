// The vectorised interpreter that runs fused kernels on the CPU. program.h explains its registers
// and how the work is divided into units, steps and splits.
#include <hwy/cache_control.h>

#include <algorithm>
#include <cmath>

#include "cpu/expr/program.h"
#include "cpu/kernels.h"
#include "runtime/parallel.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/expr/interpreter.cc"
#include <hwy/foreach_target.h>

#include "cpu/simd/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace trine::cpu::HWY_NAMESPACE {
namespace {

// Applies `function` to whole vectors, so the lanes just past `count` receive garbage.
template <class Function, class... Inputs>
HWY_INLINE void map(int64_t count, float* to, Function function, const Inputs*... inputs) {
#pragma GCC unroll 2
  for (int64_t i = 0; i < count; i += kLanes) store(function(load(inputs + i)...), to + i);
}

template <class T>
HWY_INLINE Vector round_to(Vector x) {
  T rounded[kLanes];
  store(x, rounded);
  return load(rounded);
}

void compute(const Instruction& instruction, int64_t count, float* to, const float* a,
             const float* b, const float* c) {
  using V = Vector;
  const auto unary = [&](auto function) HWY_ATTR { map(count, to, function, a); };
  const auto binary = [&](auto function) HWY_ATTR { map(count, to, function, a, b); };
  const auto flag = [](auto mask) HWY_ATTR { return hn::IfThenElseZero(mask, splat(1)); };
  switch (instruction.op) {
    case Op::kCast:
      if (instruction.dtype == DType::kF16)
        return unary([](V x) HWY_ATTR { return round_to<F16>(x); });
      return unary([](V x) HWY_ATTR { return round_to<BF16>(x); });
    case Op::kNeg: return unary([](V x) HWY_ATTR { return hn::Neg(x); });
    case Op::kAbs: return unary([](V x) HWY_ATTR { return hn::Abs(x); });
    case Op::kExp: return unary([](V x) HWY_ATTR { return exp(x); });
    case Op::kLog: return unary([](V x) HWY_ATTR { return log(x); });
    case Op::kSqrt: return unary([](V x) HWY_ATTR { return sqrt(x); });
    case Op::kRsqrt: return unary([](V x) HWY_ATTR { return hn::Div(splat(1), sqrt(x)); });
    case Op::kTanh: return unary([](V x) HWY_ATTR { return tanh(x); });
    case Op::kSigmoid: return unary([](V x) HWY_ATTR { return sigmoid(x); });
    case Op::kErf: return unary([](V x) HWY_ATTR { return erf(x); });
    case Op::kAdd: return binary([](V x, V y) HWY_ATTR { return hn::Add(x, y); });
    case Op::kSub: return binary([](V x, V y) HWY_ATTR { return hn::Sub(x, y); });
    case Op::kMul: return binary([](V x, V y) HWY_ATTR { return hn::Mul(x, y); });
    case Op::kDiv: return binary([](V x, V y) HWY_ATTR { return hn::Div(x, y); });
    case Op::kMaximum: return binary([](V x, V y) HWY_ATTR { return maximum(x, y); });
    case Op::kMinimum: return binary([](V x, V y) HWY_ATTR { return minimum(x, y); });
    case Op::kLess: return binary([=](V x, V y) HWY_ATTR { return flag(hn::Lt(x, y)); });
    case Op::kLessEqual: return binary([=](V x, V y) HWY_ATTR { return flag(hn::Le(x, y)); });
    case Op::kEqual: return binary([=](V x, V y) HWY_ATTR { return flag(hn::Eq(x, y)); });
    case Op::kNotEqual:
      return binary([=](V x, V y) HWY_ATTR { return flag(hn::Not(hn::Eq(x, y))); });
    case Op::kWhere:
      return map(
          count, to,
          [](V x, V y, V z) HWY_ATTR { return hn::IfThenElse(hn::Eq(x, splat(0)), z, y); }, a, b,
          c);
    case Op::kPow:
      // This calls the C library, because exp(y * log(x)) in f32 would lose digits.
      for (int64_t i = 0; i < count; ++i) to[i] = std::pow(a[i], b[i]);
      return;
    case Op::kConstant:
    case Op::kArgument:
    case Op::kLoad:
    case Op::kSum:
    case Op::kMean:
    case Op::kMax:
    case Op::kMin: return;  // These are not computed from operands.
  }
}

// The sum, max and min reductions, on doubles and on vectors. All of them propagate NaN.
struct Adding {
  static constexpr float kNeutral = 0;
  static double combine(double a, double b) { return a + b; }
  static Vector combine(Vector a, Vector b) { return hn::Add(a, b); }
};

struct Largest {
  static constexpr float kNeutral = -kInfinity;
  static double combine(double a, double b) { return a > b || std::isnan(a) ? a : b; }
  static Vector combine(Vector a, Vector b) { return maximum(a, b); }
};

struct Smallest {
  static constexpr float kNeutral = kInfinity;
  static double combine(double a, double b) { return a < b || std::isnan(a) ? a : b; }
  static Vector combine(Vector a, Vector b) { return minimum(a, b); }
};

template <class Body>
HWY_INLINE void visit_reduction(Op op, const Body& body) {
  if (op == Op::kMax) return body(Largest());
  if (op == Op::kMin) return body(Smallest());
  body(Adding());
}

// Reduces the first `count` lanes of a register. To limit rounding error, at most eight terms are
// added in f32, and those partial sums are accumulated in f64.
template <class Kind>
double reduce_register(const float* values, int64_t count) {
  constexpr int64_t kRun = 8 * kLanes;
  double totals[kLanes];
  std::fill_n(totals, kLanes, Kind::kNeutral);
  const int64_t whole = count / kLanes * kLanes;
  for (int64_t first = 0; first < whole; first += kRun) {
    Vector run = load(values + first);
    for (int64_t i = first + kLanes; i < std::min(first + kRun, whole); i += kLanes) {
      run = Kind::combine(run, load(values + i));
    }
    float lanes[kLanes];
    store(run, lanes);
    for (int64_t lane = 0; lane < kLanes; ++lane)
      totals[lane] = Kind::combine(totals[lane], lanes[lane]);
  }
  for (int64_t half = kLanes / 2; half > 0; half /= 2) {
    for (int64_t i = 0; i < half; ++i) totals[i] = Kind::combine(totals[i], totals[half + i]);
  }
  double total = totals[0];
  for (int64_t i = whole; i < count; ++i) total = Kind::combine(total, values[i]);
  return total;
}

// Copies with non-temporal stores, which must be aligned and should fill whole cache lines.
void stream(const float* from, int64_t count, float* to) {
  constexpr int64_t kLineFloats = 16;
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
    return buffers.pointers[kernel.operands[operand].buffer];
  };
  for (const Instruction& instruction : kernel.code) {
    if (instruction.op != Op::kLoad) continue;
    for (const FusedStore& store : kernel.stores) {
      if (address(store.operand) == address(instruction.index)) return true;
    }
  }
  return false;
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
        length_(kernel_.row_length()),
        width_(program.across_rows ? kRegisterLanes : 1),
        totals_(reinterpret_cast<double*>(buffers.scratch + thread * program.thread_bytes())),
        registers_(
            reinterpret_cast<float*>(buffers.scratch + (thread + 1) * program.thread_bytes()) -
            program.registers * kRegisterLanes) {}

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
           offset_of(row_, kernel_.kept, view.kept_strides) + element_;
  }
  float* value(int id) const {
    if (home(id) >= 0) return plain_lanes(home(id));
    return registers_ + program_.register_of[id] * kRegisterLanes;
  }
  double* total(int id) const { return totals_ + program_.total_of[id] * width_; }
  double* split_totals(int64_t unit, int64_t split) const {
    return reinterpret_cast<double*>(buffers_.scratch +
                                     program_.threads * program_.thread_bytes()) +
           (unit * program_.splits + split) * program_.total_count();
  }

  void start(int64_t unit) {
    row_ = unit * width_;
    rows_ = std::min(width_, kernel_.rows() - row_);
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
  // and calls body(pointer, stride, first lane, lanes) for each.
  template <class Body>
  void for_runs(const FusedOperand& operand, int64_t count, const Body& body) const {
    const bool across = program_.across_rows;
    const Dims& sizes = across ? kernel_.kept : kernel_.reduced;
    const Dims& strides = across ? operand.kept_strides : operand.reduced_strides;
    const int64_t base = across ? offset_of(element_, kernel_.reduced, operand.reduced_strides)
                                : offset_of(row_, kernel_.kept, operand.kept_strides);
    const int last = sizes.size() - 1;
    visit_float(operand.dtype, [&]<class T>(T) HWY_ATTR {
      T* data = static_cast<T*>(buffers_.pointers[operand.buffer]) + base;
      for (int64_t lane = 0, run = 0; lane < count; lane += run) {
        const int64_t index = (across ? row_ : element_) + lane;
        run = last == 0 || count == 1 ? count
                                      : std::min(count - lane, sizes[last] - index % sizes[last]);
        T* first = data + offset_of(index, sizes, strides);
        body(first, strides[last], lane, run);
        if (strides[last] == 1) prefetch_after(first, run);
      }
    });
  }

  void evaluate(int id, int64_t count) {
    const Instruction& instruction = kernel_.code[id];
    float* to = value(id);
    if (home(id) >= 0) prefetch_after(to, count);
    if (instruction.op == Op::kLoad) {
      if (home(id) >= 0) return;
      for_runs(kernel_.operands[instruction.index], count,
               [to](const auto* from, int64_t step, int64_t lane, int64_t run) HWY_ATTR {
                 if (step != 0) return convert(from, step, run, to + lane, 1);
                 std::fill_n(to + lane, run, static_cast<float>(*from));
               });
    } else if (instruction.op == Op::kConstant) {
      std::fill_n(to, count, instruction.constant);
    } else if (instruction.op == Op::kArgument) {
      std::fill_n(to, count, buffers_.numbers[instruction.index]);
    } else if (is_reduction(instruction.op)) {
      const double divisor = instruction.op == Op::kMean ? static_cast<double>(length_) : 1;
      for (int64_t i = 0; i < count; ++i) to[i] = static_cast<float>(total(id)[i] / divisor);
    } else {
      const auto& inputs = instruction.inputs;
      compute(instruction, count, to, value(inputs[0]), value(inputs[1]), value(inputs[2]));
    }
  }

  void run_row_steps(int phase) {
    const bool meets_elements = !program_.across_rows && phase < kernel_.passes;
    for (const int id : program_.row_steps[phase]) {
      evaluate(id, rows_);
      if (meets_elements) std::fill_n(value(id), std::min(length_, kRegisterLanes), *value(id));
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
    const float* values = value(kernel_.code[id].inputs[0]);
    if (program_.across_rows) return add_lanes(id, values);
    visit_reduction(kernel_.code[id].op, [&]<class Kind>(Kind) HWY_ATTR {
      *total(id) = Kind::combine(*total(id), reduce_register<Kind>(values, count));
    });
  }

  void run_pass(int pass, int64_t first_step, int64_t end_step) {
    for (int64_t step = first_step; step < end_step; ++step) {
      element_ = program_.across_rows ? step : step * kRegisterLanes;
      const int64_t count =
          program_.across_rows ? rows_ : std::min(kRegisterLanes, length_ - element_);
      // Instructions work on whole vectors, which must not reach past the end of a tensor's row.
      uses_homes_ = !in_place_ && count % kLanes == 0;
      for (const int id : program_.passes[pass]) {
        if (is_reduction(kernel_.code[id].op)) {
          feed(id, count);
        } else {
          evaluate(id, count);
        }
      }
      if (pass + 1 == kernel_.passes) run_stores(false, count);
    }
    element_ = 0;
    uses_homes_ = false;
  }

  void run_stores(bool per_row, int64_t count) {
    for (const FusedStore& result : kernel_.stores) {
      if (result.per_row != per_row || home(result.value) == result.operand) continue;
      if (program_.streams && !in_place_ && !per_row && program_.is_plain(result.operand)) {
        stream(value(result.value), count, plain_lanes(result.operand));
        continue;
      }
      for_runs(kernel_.operands[result.operand], count,
               [from = value(result.value)](auto* to, int64_t step, int64_t lane, int64_t run)
                   HWY_ATTR { convert(from + lane, 1, run, to, step); });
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
  int64_t row_ = 0;
  int64_t rows_ = 0;
  int64_t element_ = 0;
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
