// The intermediate representation (IR) of one fused kernel, which expr/schedule.h produces and a
// back end compiles or interprets.
//
// The kernel's iteration space, or domain, is seen as a matrix. The axes that are kept index its
// rows, and the axes that are reduced index the elements of a row. A kernel with no reductions has
// a single row.
//
// A reduction may depend on an earlier one, as in softmax, so the kernel makes one or more passes
// over each row. Each pass accumulates the reductions whose inputs are known by then, and the last
// pass also stores the elementwise results.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "trine/tensor.h"

namespace trine {

// arity_of and is_reduction rely on this order: leaves, unary ops, binary ops, ternary ops and
// reductions. Each of the other predicates below names a run of neighbours too.
enum class Op {
  kConstant,
  kArgument,
  kLoad,
  kCast,
  kNeg,
  kAbs,
  kSign,
  kRound,
  kFloor,
  kCeil,
  kNot,
  kStopGradient,
  kExp,
  kExpm1,
  kLog,
  kLog1p,
  kSin,
  kCos,
  kSqrt,
  kRsqrt,
  kTanh,
  kSigmoid,
  kErf,
  kAdd,
  kSub,
  kMul,
  kDiv,
  kPow,
  kMaximum,
  kMinimum,
  kLess,
  kLessEqual,
  kEqual,
  kNotEqual,
  kAnd,
  kOr,
  kWhere,
  kClamp,
  kSum,
  kMean,
  kMax,
  kMin,
};

const char* name_of(Op op);
constexpr bool is_reduction(Op op) { return op >= Op::kSum; }
constexpr int arity_of(Op op) {
  if (op < Op::kCast) return 0;
  if (op < Op::kAdd || is_reduction(op)) return 1;
  return op >= Op::kWhere ? 3 : 2;
}
constexpr bool is_comparison(Op op) { return op >= Op::kLess && op <= Op::kNotEqual; }
constexpr bool is_logical(Op op) { return op == Op::kNot || op == Op::kAnd || op == Op::kOr; }

// One value in SSA form. Its id is its index in FusedKernel::code.
struct Instruction {
  Op op = Op::kConstant;
  std::array<int, 3> inputs{};  // The ids of earlier instructions.
  int index = 0;  // For kLoad an index into `operands`, and for kArgument one into `numbers`.
  float constant = 0;
  DType dtype = DType::kF32;  // The dtype that kCast rounds to.
  bool per_row = false;       // Whether the value is the same for every element of a row.
  int phase = 0;              // How many passes must finish before the value is known.
};

// A strided view of a buffer that a kernel reads or writes.
struct FusedOperand {
  // A buffer that takes no memory, and in which each element equals its own offset.
  static constexpr int kOffsets = -1;

  bool operator==(const FusedOperand&) const = default;

  int buffer = 0;
  DType dtype = DType::kF32;
  bool aligned = false;  // Whether its address is a multiple of 16 bytes.
  Dims kept_strides{};
  Dims reduced_strides{};
};

// Writes an instruction's value to an operand, once for each row or once for each element.
struct FusedStore {
  int value = 0;
  int operand = 0;
  bool per_row = false;
  // The operand is instead a contiguous f32 matrix of `partial_rows` rows, and each row of the
  // domain is added to one of those. See expr/column_sums.h.
  bool sums_rows = false;
};

struct FusedKernel {
  int64_t rows() const;
  int64_t row_length() const;
  std::vector<int> reductions() const;
  // The ids, in execution order, of the reductions that a pass accumulates and of the elementwise
  // instructions that it needs.
  std::vector<int> steps_of_pass(int pass) const;

  // The sizes of the kept axes and of the reduced axes. Each list has at least one axis, and ends
  // with the axis of the smallest stride.
  Dims kept;
  Dims reduced;
  // Whether the innermost axis in memory is a kept one, as in the column sums of a row-major
  // matrix.
  bool kept_is_inner = false;
  int passes = 1;
  int64_t partial_rows = 0;
  std::vector<Instruction> code{};
  std::vector<FusedOperand> operands{};
  std::vector<FusedStore> stores{};
};

// The run-time arguments of a kernel, which may change between launches.
struct FusedBuffers {
  void* const* pointers = nullptr;  // Indexed by FusedOperand::buffer.
  const float* numbers = nullptr;   // The scalars, indexed by Instruction::index.
  std::byte* scratch = nullptr;
};

// A FusedKernel that one back end has made ready to run.
class FusedProgram {
 public:
  FusedProgram() = default;
  FusedProgram(const FusedProgram&) = delete;
  FusedProgram& operator=(const FusedProgram&) = delete;
  virtual ~FusedProgram() = default;

  virtual size_t scratch_bytes() const = 0;
  virtual std::string source() const = 0;
};

}  // namespace trine
