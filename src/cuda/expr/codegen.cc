// In the generated code, the value of instruction N is named vN. A per-row value is an array over
// the thread's rows, and any other is a float inside the loop over elements. Operand N is read or
// written through the pointer pN.
#include "cuda/expr/codegen.h"

#include <bit>
#include <set>

#include "core/arithmetic.h"
#include "core/fail.h"
#include "core/floats.h"

namespace trine::cuda {
namespace {

using Slot = FusedSource::Slot;

const char* type_name(DType dtype) {
  switch (dtype) {
    case DType::kF32: return "float";
    case DType::kF16: return "F16";
    case DType::kBF16: return "BF16";
    case DType::kI8: return "signed char";
    case DType::kU8:
    case DType::kF8E4M3: return "unsigned char";  // The op refuses fp8 before any launch.
    case DType::kI32: return "int";
    case DType::kI64: break;
  }
  return "long long";
}

const char* reduction_kind(Op op) {
  return op == Op::kMax ? "Largest" : op == Op::kMin ? "Smallest" : "Adding";
}

std::string formula(const Instruction& instruction, const std::string& a, const std::string& b,
                    const std::string& c) {
  switch (instruction.op) {
    case Op::kConstant:
      return concat("__uint_as_float(", std::bit_cast<uint32_t>(instruction.constant), "u) /* ",
                    instruction.constant, " */");
    case Op::kCast: return concat("widen(narrow(", a, ", ", type_name(instruction.dtype), "()))");
    case Op::kNeg: return "-" + a;
    case Op::kAbs: return concat("fabsf(", a, ")");
    case Op::kRound: return concat("rintf(", a, ")");
    case Op::kNot: return concat(a, " == 0");
    case Op::kSign:
    case Op::kSigmoid: return concat(name_of(instruction.op), "(", a, ")");
    case Op::kAdd: return concat(a, " + ", b);
    case Op::kSub: return concat(a, " - ", b);
    case Op::kMul: return concat(a, " * ", b);
    case Op::kDiv: return concat(a, " / ", b);
    case Op::kPow: return concat("powf(", a, ", ", b, ")");
    case Op::kMaximum:
    case Op::kMinimum: return concat(name_of(instruction.op), "(", a, ", ", b, ")");
    case Op::kLess: return concat(a, " < ", b);
    case Op::kLessEqual: return concat(a, " <= ", b);
    case Op::kEqual: return concat(a, " == ", b);
    case Op::kNotEqual: return concat(a, " != ", b);
    case Op::kWhere: return concat(a, " != 0 ? ", b, " : ", c);
    case Op::kAnd: return concat(a, " != 0 && ", b, " != 0");
    case Op::kOr: return concat(a, " != 0 || ", b, " != 0");
    case Op::kClamp: return concat("minimum(maximum(", a, ", ", b, "), ", c, ")");
    case Op::kFloor:
    case Op::kCeil:
    case Op::kExp:
    case Op::kExpm1:
    case Op::kLog1p:
    case Op::kSin:
    case Op::kCos:
    case Op::kLog:
    case Op::kSqrt:
    case Op::kRsqrt:
    case Op::kTanh:
    case Op::kErf: return concat(name_of(instruction.op), "f(", a, ")");
    case Op::kArgument:
    case Op::kLoad:
    case Op::kStopGradient:
    case Op::kSum:
    case Op::kMean:
    case Op::kMax:
    case Op::kMin: break;
  }
  fail(name_of(instruction.op), " is not an elementwise op");
}

// The compiler may contract a product and a sum into an FMA in one copy of an expression and not in
// another, and x == x.max() could then miss its element. So this marks the instructions that feed a
// max, a min or a test of equality, and their arithmetic is generated without contraction,
// and with true division.
std::vector<bool> compared_steps(const std::vector<Instruction>& code) {
  std::vector<bool> compared(code.size());
  for (auto id = static_cast<int>(code.size()) - 1; id >= 0; --id) {
    const Op op = code[id].op;
    const bool compares =
        op == Op::kMax || op == Op::kMin || op == Op::kEqual || op == Op::kNotEqual;
    if (!compares && (!compared[id] || is_reduction(op))) continue;
    for (int i = 0; i < arity_of(op); ++i) compared[code[id].inputs[i]] = true;
  }
  return compared;
}

class Generator {
 public:
  Generator(const FusedKernel& kernel, const FusedPlan& plan)
      : kernel_(kernel),
        layout_(plan.layout),
        grid_(plan.grid),
        reductions_(kernel.reductions()),
        compared_(compared_steps(kernel.code)) {}

  FusedSource run() && {
    find_block();
    const bool loops = kernel_.partial_rows > 0;
    if (loops) open_row_loop();
    find_row(loops ? "first_row + row_thread()" : "Count(row_block) * kRowThreads + row_thread()");
    if (!loops) line("follow_previous_kernel();");
    if (layout_.resident) load_turn(early_loads());
    row_values(0);
    for (int pass = 0; pass < kernel_.passes; ++pass) {
      element_pass(pass);
      if (loops && pass == 0) prefetch_next_row();
      finish_reductions(pass + 1);
      row_values(pass + 1);
    }
    for (const FusedStore& store : kernel_.stores) {
      if (store.per_row) store_row(store);
    }
    if (loops) close_row_loop();
    source_.constants = concat(
        "constexpr int kVector = ", layout_.vector, ", kUnroll = ", layout_.unroll,
        ", kRowThreads = ", layout_.row_threads, ", kElementThreads = ", layout_.element_threads,
        ";\nconstexpr bool kAcrossRows = ", layout_.across_rows, ", kResident = ", layout_.resident,
        ", kOnePass = ", kernel_.passes == 1, ", kRagged = ", layout_.ragged, ";\ntypedef ",
        layout_.wide ? "long long" : "int", " Offset;\ntypedef unsigned ",
        layout_.wide ? "long long" : "int", " Count;\n");
    source_.body = concat("struct Words { long long at[", source_.words.size(),
                          "]; };\nextern \"C\" __global__ void __launch_bounds__(kThreads",
                          layout_.resident_blocks > 0 ? concat(", ", layout_.resident_blocks) : "",
                          ") ", kFusedEntry, "(const Words words) {\n", source_.body, "}\n");
    return std::move(source_);
  }

 private:
  template <class... Parts>
  void line(const Parts&... parts) {
    const std::string text = concat(parts...);
    if (text.starts_with('}')) --depth_;
    source_.body += concat(std::string(2 * depth_, ' '), text, '\n');
    if (text.ends_with('{')) ++depth_;
  }

  // Each of these two adds a word to the kernel's parameter, and returns the expression that reads
  // it. A slot's value is filled in at each launch.
  std::string word(const std::string& type, int64_t value) {
    source_.words.push_back(value);
    return concat("(", type, ")words.at[", source_.words.size() - 1, "]");
  }
  std::string slot(const std::string& type, Slot::Kind kind, int index = 0) {
    source_.slots.push_back({kind, index, static_cast<int>(source_.words.size())});
    return word(type, 0);
  }

  // Emits the code that splits `item` into the coordinates name0, name1 and so on. On the
  // vectorised side it also defines `lanes`, the number of the vector's elements that are in
  // bounds.
  void coordinates(char name, const std::string& item, const Dims& sizes, bool has_vectors) {
    const int last = sizes.size() - 1;
    line("Count ", name, "_rest = ", item, ";");
    for (int axis = last; axis >= 0; --axis) {
      const bool in_vectors = has_vectors && axis == last;
      const char* scale = in_vectors ? " * kVector;" : ";";
      if (axis == 0) {
        line("const Offset ", name, axis, " = ", name, "_rest", scale);
        break;
      }
      const std::string size = word(
          "Count", std::max<int64_t>(ceil_div(sizes[axis], in_vectors ? layout_.vector : 1), 1));
      line("const Offset ", name, axis, " = ", name, "_rest % ", size, scale);
      line(name, "_rest /= ", size, ";");
    }
    if (!has_vectors) return;
    line("const int lanes = ",
         layout_.ragged
             ? concat("min(Offset(kVector), ", word("Offset", sizes[last]), " - ", name, last, ")")
             : "kVector",
         ";");
  }

  std::string offset(char name, const Dims& strides, bool packed) {
    std::string sum;
    for (int axis = 0; axis < strides.size(); ++axis) {
      sum += concat(" + ", name, axis);
      if (!packed || axis + 1 < strides.size()) sum += " * " + word("Offset", strides[axis]);
    }
    return sum;
  }

  bool is_packed(int operand) const { return layout_.lanes[operand] == Lanes::kPacked; }

  std::string holder(int operand) const {
    const Lanes lanes = layout_.lanes[operand];
    const FusedOperand& view = kernel_.operands[operand];
    if (view.buffer == FusedOperand::kOffsets) return "Offsets";
    const char* packed = is_float(view.dtype) ? "Packed" : "Integers";
    return concat(lanes == Lanes::kPacked ? packed
                  : lanes == Lanes::kSame ? "Same"
                                          : "Strided",
                  "<", type_name(view.dtype), ">");
  }

  // Returns the arguments of a load or store of an operand's vector: its address, step and count.
  std::string vector_at(int index, bool per_row) {
    const FusedOperand& operand = kernel_.operands[index];
    const Dims& along = layout_.across_rows ? operand.kept_strides : operand.reduced_strides;
    const std::string within =
        per_row ? ""
                : offset('e', operand.reduced_strides, is_packed(index) && !layout_.across_rows);
    const std::string step =
        layout_.lanes[index] == Lanes::kStrided ? word("Offset", along[along.size() - 1]) : "0";
    return concat("p", index, within, ", ", step, ", ", per_row ? "rows" : "count");
  }

  void find_block() {
    line("const unsigned splits = ", word("unsigned", grid_.splits), ";");
    if (reductions_.empty()) {
      line("const unsigned row_block = 0, split = blockIdx.x;");
    } else if (layout_.resident) {
      line("const unsigned row_block = blockIdx.x, split = 0;");
    } else {
      line("const unsigned row_block = blockIdx.x / splits, split = blockIdx.x % splits;");
    }
    line("const Count turn = kUnroll * kElementThreads, end = ", word("Count", grid_.element_items),
         ";");
  }

  void find_row(const char* row) {
    line("const Count row = ", row, ";");
    coordinates('k', "row", kernel_.kept, layout_.across_rows);
    line("const int rows = row < ", word("Count", grid_.row_items), " ? ",
         layout_.across_rows ? "lanes" : "1", " : 0;");
    for (int i = 0; i < std::ssize(kernel_.operands); ++i) {
      const FusedOperand& operand = kernel_.operands[i];
      const bool in_memory = operand.buffer != FusedOperand::kOffsets;
      const std::string type = in_memory ? concat(type_name(operand.dtype), "*") : "Offset";
      const std::string base = in_memory ? slot(type, Slot::Kind::kBuffer, operand.buffer) : "0";
      line(type, " const p", i, " = ", base,
           offset('k', operand.kept_strides, is_packed(i) && layout_.across_rows), ";");
    }
  }

  // A kernel that sums its rows loops over them, and adds to the array tN for operand N.
  void open_row_loop() {
    for (const FusedStore& store : kernel_.stores) {
      if (store.sums_rows) line("float t", store.operand, "[kUnroll][kVector] = {};");
    }
    line("const Count partial_rows = gridDim.x * kRowThreads;");
    line("follow_previous_kernel();");
    line("#pragma unroll 1");
    line("for (Count first_row = row_block * kRowThreads; first_row < ",
         word("Count", grid_.row_items), "; first_row += partial_rows) {");
  }

  // Few blocks fit on an SM, so memory would be idle while they reduce their rows.
  void prefetch_next_row() {
    line("{");
    find_row("first_row + partial_rows + row_thread()");
    open_items();
    for (const int id : early_loads())
      line("prefetch(", vector_at(kernel_.code[id].index, false), ");");
    line("}");
    line("}");
  }

  void close_row_loop() {
    line("}");
    line("const int rows = 1;");
    line("const Offset partial = Offset(row_block * kRowThreads + row_thread()) * ",
         word("Offset", kernel_.row_length()), ";");
    open_items();
    const char* holder = kernel_.row_length() % 4 == 0 && layout_.vector > 1 ? "Packed" : "Strided";
    for (const FusedStore& store : kernel_.stores) {
      if (!store.sums_rows) continue;
      const int buffer = kernel_.operands[store.operand].buffer;
      line(holder, "<float>::store(t", store.operand, "[u], ",
           slot("float*", Slot::Kind::kBuffer, buffer), " + partial + e0, 1, count);");
    }
    line("}");
  }

  // Returns the expression for an instruction's value, for use inside a loop over j.
  std::string value(int id) const {
    return concat("v", id, kernel_.code[id].per_row ? "[j % kWidth]" : "");
  }

  std::string expression(int id) {
    const Instruction& instruction = kernel_.code[id];
    if (instruction.op == Op::kLoad) return concat("l", id, instruction.per_row ? "[j]" : "[u][j]");
    if (instruction.op == Op::kArgument) {
      return concat("__uint_as_float(", slot("unsigned", Slot::Kind::kNumber, instruction.index),
                    ")");
    }
    const auto& inputs = instruction.inputs;
    if (compared_[id] && instruction.op >= Op::kAdd && instruction.op <= Op::kMul) {
      return concat("__f", name_of(instruction.op), "_rn(", value(inputs[0]), ", ",
                    value(inputs[1]), ")");
    }
    if (instruction.op == Op::kDiv && !compared_[id] && kernel_.code[inputs[1]].per_row) {
      return concat("divide(", value(inputs[0]), ", ", value(inputs[1]), ")");
    }
    return formula(instruction, value(inputs[0]), value(inputs[1]), value(inputs[2]));
  }

  void row_values(int phase) {
    for (int id = 0; id < std::ssize(kernel_.code); ++id) {
      const Instruction& instruction = kernel_.code[id];
      if (!instruction.per_row || instruction.phase != phase || is_reduction(instruction.op))
        continue;
      if (instruction.op == Op::kLoad) {
        line(holder(instruction.index), " l", id, "; l", id, ".load(",
             vector_at(instruction.index, true), ");");
      }
      line("float v", id, "[kWidth]; EACH(j, kWidth) v", id, "[j] = ", expression(id), ";");
    }
  }

  void open_items() {
    line("EACH(u, kUnroll) {");
    line("const Count item = ", layout_.resident ? "" : "first + ",
         "u * kElementThreads + element_thread();");
    coordinates('e', "item", kernel_.reduced, !layout_.across_rows);
    line("const int count = item < end && rows > 0 ? lanes : 0;");
  }

  // The first few loads that come from main memory, and are not shared by all rows. A resident
  // row starts with them, since a later pass would otherwise wait for memory a second time.
  std::vector<int> early_loads() const {
    constexpr size_t kMost = 4;
    std::vector<int> loads;
    for (int id = 0; id < std::ssize(kernel_.code) && loads.size() < kMost; ++id) {
      const Instruction& load = kernel_.code[id];
      if (load.op != Op::kLoad || load.per_row || !is_packed(load.index)) continue;
      const Dims& strides = kernel_.operands[load.index].kept_strides;
      if (strides[strides.size() - 1] != 0) loads.push_back(id);
    }
    return loads;
  }

  // An operation may be in place, so all the loads of an iteration come before any of its stores.
  void load_turn(const std::vector<int>& steps) {
    if (!layout_.resident) loaded_.clear();
    std::vector<int> loads;
    for (const int id : steps) {
      if (kernel_.code[id].op == Op::kLoad && loaded_.insert(id).second) loads.push_back(id);
    }
    if (loads.empty()) return;
    for (const int id : loads) line(holder(kernel_.code[id].index), " l", id, "[kUnroll];");
    open_items();
    for (const int id : loads)
      line("l", id, "[u].load(", vector_at(kernel_.code[id].index, false), ");");
    line("}");
  }

  // Each pass computes the values that it needs afresh. If the row stays in registers, the compiler
  // eliminates the common subexpressions.
  void element_pass(int pass) {
    const std::vector<int> steps = kernel_.steps_of_pass(pass);
    std::vector<FusedStore> stores;
    for (const FusedStore& store : kernel_.stores) {
      if (!store.per_row && pass + 1 == kernel_.passes) stores.push_back(store);
    }
    const std::vector<int> fed = reductions_of_phase(pass + 1);
    for (const int id : fed)
      line("Reduction<", reduction_kind(kernel_.code[id].op), "> r", id, ";");
    if (!layout_.resident) {
      line("#pragma unroll 1");
      line("for (Count first = split * turn; first < end; first += splits * turn) {");
    }
    load_turn(steps);
    open_items();
    for (const FusedStore& store : stores) line("float s", store.operand, "[kVector];");
    line("EACH(j, kVector) {");
    for (const int id : steps) {
      if (is_reduction(kernel_.code[id].op)) {
        line("if (j < count) r", id, ".add(j, ", value(kernel_.code[id].inputs[0]), ");");
      } else {
        line("const float v", id, " = ", expression(id), ";");
      }
    }
    for (const FusedStore& store : stores)
      line("s", store.operand, "[j] = ", value(store.value), ";");
    line("}");
    for (const FusedStore& store : stores) {
      if (store.sums_rows) {
        line("if (count > 0) EACH(j, kVector) t", store.operand, "[u][j] += s", store.operand,
             "[j];");
        continue;
      }
      line(holder(store.operand), "::store(s", store.operand, ", ", vector_at(store.operand, false),
           ");");
    }
    line("}");
    if (layout_.resident) return;
    for (const int id : fed) line("r", id, ".end_turn();");
    line("}");
  }

  std::vector<int> reductions_of_phase(int phase) const {
    std::vector<int> ids = reductions_;
    std::erase_if(ids, [&](int id) { return kernel_.code[id].phase != phase; });
    return ids;
  }

  void finish_reductions(int phase) {
    const std::vector<int> ids = reductions_of_phase(phase);
    for (const int id : ids) line("float v", id, "[kWidth]; r", id, ".join_threads(v", id, ");");
    if (!ids.empty() && kernel_.passes == 1 && !layout_.resident) {
      const auto for_each = [&](const char* function, const char* last) {
        for (size_t i = 0; i < ids.size(); ++i) {
          line("r", ids[i], ".", function, "(v", ids[i], ", totals + ", i, " * each, ", last, ");");
        }
      };
      line("if (splits > 1) {");
      line("const unsigned each = splits * kWidth * kRowThreads;");
      line("float* const totals = ", slot("float*", Slot::Kind::kScratch), " + row_block * ",
           ids.size(), " * each;");
      for_each("leave", "split");
      line("if (!is_last_block(", slot("unsigned*", Slot::Kind::kCounter),
           " + row_block, splits)) return;");
      for_each("join_splits", "splits");
      line("}");
    }
    for (const int id : ids) {
      if (kernel_.code[id].op != Op::kMean) continue;
      const auto length = std::bit_cast<uint32_t>(static_cast<float>(kernel_.row_length()));
      line("EACH(j, kWidth) v", id, "[j] /= __uint_as_float(", word("unsigned", length), ");");
    }
  }

  void store_row(const FusedStore& store) {
    line("if (element_thread() == 0) ", holder(store.operand), "::store(v", store.value, ", ",
         vector_at(store.operand, true), ");");
  }

  const FusedKernel& kernel_;
  const FusedLayout& layout_;
  const FusedGrid& grid_;
  const std::vector<int> reductions_;
  const std::vector<bool> compared_;
  std::set<int> loaded_;
  FusedSource source_;
  size_t depth_ = 1;
};

}  // namespace

FusedSource generate_source(const FusedKernel& kernel, const FusedPlan& plan) {
  return Generator(kernel, plan).run();
}

}  // namespace trine::cuda
