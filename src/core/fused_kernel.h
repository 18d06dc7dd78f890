// One launch of a fused expression, as the scheduler hands it to a back end.
//
// Its domain is rows x elements: the kept axes number the rows, and the reduced axes the elements
// of a row. A kernel with no reductions is one row. It makes one or more passes over each row; a
// pass feeds some reductions, and the last also stores the elementwise results.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "trine/tensor.h"

namespace trine {

// In order: leaves, then one input, two, three, and reductions.
enum class Op {
  kConstant,
  kArgument,
  kLoad,
  kCast,
  kNeg,
  kAbs,
  kExp,
  kLog,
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
  kWhere,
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
  return op == Op::kWhere ? 3 : 2;
}

struct Instruction {
  Op op = Op::kConstant;
  std::array<int, 3> inputs{};  // Earlier instructions.
  int index = 0;                // The operand of a load; the argument that holds a number.
  float constant = 0;
  DType dtype = DType::kF32;  // Of a cast.
  bool per_row = false;       // The same for every element of a row.
  int phase = 0;              // The passes that must end before it is known.
};

// Memory that a kernel reads or writes.
struct FusedOperand {
  int buffer = 0;
  DType dtype = DType::kF32;
  bool aligned = false;  // To 16 bytes.
  Dims kept_strides{};
  Dims reduced_strides{};
};

struct FusedStore {
  int value = 0;
  int operand = 0;
  bool per_row = false;
};

struct FusedKernel {
  int64_t rows() const;
  int64_t row_length() const;
  std::vector<int> reductions() const;
  // In order: the elementwise instructions that a pass needs, and the reductions that it feeds.
  std::vector<int> steps_of_pass(int pass) const;

  // Each has at least one axis. The last is the one that lies closest together in memory.
  Dims kept;
  Dims reduced;
  bool kept_is_inner = false;  // Neighbours in memory belong to different rows.
  int passes = 1;
  std::vector<Instruction> code;
  std::vector<FusedOperand> operands;
  std::vector<FusedStore> stores;
};

// What differs between calls of one kernel.
struct FusedBuffers {
  void* const* pointers = nullptr;  // By buffer.
  const float* numbers = nullptr;   // By argument.
  std::byte* scratch = nullptr;
};

// A kernel as one back end has prepared it.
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
