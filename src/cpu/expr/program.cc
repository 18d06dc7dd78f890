#include "cpu/expr/program.h"

#include <algorithm>
#include <sstream>
#include <utility>

#include "core/arithmetic.h"
#include "runtime/parallel.h"

namespace trine::cpu {
namespace {

constexpr int64_t kTaskElements = 8192;
// Each split of a reduction leaves partial results in scratch, so their number is limited.
constexpr int64_t kMaxSplitTasks = 128;
constexpr size_t kLineBytes = 64;
// Longer registers take fewer dispatches, but only a few of them fit in L1.
constexpr int64_t kShortRegister = 512;
constexpr int64_t kLongRegister = 2048;
constexpr int kMostLongRegisters = 4;
constexpr size_t kRegisterBytes = kShortRegister * sizeof(float);
constexpr size_t kTotalBytes = kShortRegister * sizeof(double);

// Linear-scan register allocation. A per-row value keeps its register throughout, because later
// steps and passes read it. An elementwise value frees its register after its last use.
void assign_registers(BlockProgram& program) {
  const std::vector<Instruction>& code = program.kernel.code;
  const auto count = static_cast<int>(code.size());
  std::vector<int> last_use(count);
  for (int id = 0; id < count; ++id) {
    for (int i = 0; i < arity_of(code[id].op); ++i) last_use[code[id].inputs[i]] = id;
  }
  for (const FusedStore& store : program.kernel.stores) last_use[store.value] = count;

  std::vector<int> free;
  for (int id = 0; id < count; ++id) {
    for (int i = 0; i < arity_of(code[id].op); ++i) {
      const int input = code[id].inputs[i];
      if (code[input].per_row || last_use[input] != id) continue;
      free.push_back(program.register_of[input]);
      // The same value may also be another input, and must be freed only once.
      last_use[input] = -1;
    }
    if (code[id].per_row || free.empty()) {
      program.register_of.push_back(program.registers++);
    } else {
      program.register_of.push_back(free.back());
      free.pop_back();
    }
  }
}

std::vector<bool> values_with_one_use(const FusedKernel& kernel) {
  std::vector<int> uses(kernel.code.size());
  for (const Instruction& instruction : kernel.code) {
    for (int i = 0; i < arity_of(instruction.op); ++i) ++uses[instruction.inputs[i]];
  }
  std::vector<bool> has_one(uses.size());
  for (size_t id = 0; id < uses.size(); ++id) has_one[id] = uses[id] == 1;
  for (const FusedStore& store : kernel.stores) has_one[store.value] = false;
  return has_one;
}

int64_t register_lanes(const BlockProgram& program) {
  if (program.across_rows || program.registers > kMostLongRegisters) return kShortRegister;
  // Each further pass first fills a register with its row's reduction.
  return program.kernel.passes == 1 ? kLongRegister : kLongRegister / 2;
}

void split_work(BlockProgram& program) {
  const int64_t rows = program.rows;
  const int64_t length = program.row_length;
  // Short rows also run across rows, because strided loads cost less than dispatching instructions
  // on nearly empty registers.
  constexpr int64_t kFewLanes = 16;
  program.across_rows = rows >= kFewLanes && (program.kernel.kept_is_inner || length < kFewLanes);
  program.lanes = register_lanes(program);
  program.prefetches = rows * length > 1 << 20;
  program.units = program.across_rows ? ceil_div(rows, program.lanes) : rows;
  program.steps = program.across_rows ? length : ceil_div(length, program.lanes);

  const int64_t unit_elements = length * (program.across_rows ? std::min(rows, program.lanes) : 1);
  int64_t splits = program.kernel.passes == 1 ? unit_elements / kTaskElements : 1;
  if (!program.reductions.empty()) splits = std::min(splits, kMaxSplitTasks / program.units);
  program.split_steps = ceil_div(program.steps, std::max<int64_t>(splits, 1));
  if (splits > 1) program.splits = ceil_div(program.steps, program.split_steps);
  program.task_units = ceil_div(kTaskElements, unit_elements + 1);
  program.threads = threads_for(
      program.threads, std::min(rows * length, INT64_MAX >> 16) * std::ssize(program.kernel.code));
}

void find_homes(BlockProgram& program) {
  constexpr int64_t kLeastStreamedBytes = 32 << 20;
  const FusedKernel& kernel = program.kernel;
  const auto is_plain = [&](const FusedStore& store) {
    return !store.per_row && program.is_plain(store.operand);
  };
  const int64_t outputs = std::ranges::count_if(kernel.stores, is_plain);
  const int64_t elements = program.rows * program.row_length;
  program.streams = outputs > 0 && elements >= kLeastStreamedBytes / 4 / outputs;
  for (const Instruction& instruction : kernel.code) {
    const bool has_home =
        instruction.op == Op::kLoad && !instruction.per_row && program.is_plain(instruction.index);
    program.home_of.push_back(has_home ? instruction.index : -1);
  }
  for (const FusedStore& store : kernel.stores) {
    const Instruction& value = kernel.code[store.value];
    if (!program.streams && is_plain(store) && !value.per_row && arity_of(value.op) > 0) {
      program.home_of[store.value] = store.operand;
    }
  }
}

}  // namespace

BlockProgram::BlockProgram(FusedKernel fused, int thread_count)
    : kernel(std::move(fused)),
      rows(kernel.rows()),
      row_length(kernel.row_length()),
      reductions(kernel.reductions()),
      row_steps(kernel.passes + 1),
      total_of(kernel.code.size()),
      has_one_use(values_with_one_use(kernel)),
      threads(thread_count) {
  for (int pass = 0; pass < kernel.passes; ++pass) passes.push_back(kernel.steps_of_pass(pass));
  for (int id = 0; id < std::ssize(kernel.code); ++id) {
    if (kernel.code[id].per_row) row_steps[kernel.code[id].phase].push_back(id);
  }
  for (int i = 0; i < std::ssize(reductions); ++i) total_of[reductions[i]] = i;
  assign_registers(*this);
  split_work(*this);
  find_homes(*this);
}

bool BlockProgram::is_plain(int operand) const {
  const FusedOperand& view = kernel.operands[operand];
  const Dims& strides = across_rows ? view.kept_strides : view.reduced_strides;
  return view.dtype == DType::kF32 && strides.size() == 1 && strides[0] == 1;
}

size_t BlockProgram::scratch_bound(int threads, int instructions, int reductions) {
  constexpr size_t kLongBytes = kMostLongRegisters * kLongRegister * sizeof(float);
  return threads * (kLongBytes + instructions * (kRegisterBytes + kLineBytes) +
                    reductions * kTotalBytes) +
         kMaxSplitTasks * reductions * kTotalBytes;
}

size_t BlockProgram::thread_bytes() const {
  return round_up(total_count() * sizeof(double) + kernel.code.size() * sizeof(float*),
                  kLineBytes) +
         registers * lanes * sizeof(float);
}

size_t BlockProgram::scratch_bytes() const {
  return threads * thread_bytes() +
         (splits > 1 ? units * splits * total_count() * sizeof(double) : 0);
}

std::string BlockProgram::source() const {
  std::ostringstream text;
  const auto list = [&](const std::vector<int>& ids) {
    for (const int id : ids) {
      const Instruction& instruction = kernel.code[id];
      text << "  r" << register_of[id] << " = " << name_of(instruction.op);
      for (int i = 0; i < arity_of(instruction.op); ++i)
        text << " r" << register_of[instruction.inputs[i]];
      if (instruction.op == Op::kConstant) text << ' ' << instruction.constant;
      if (instruction.op == Op::kArgument) text << ' ' << instruction.index;
      if (instruction.op == Op::kLoad)
        text << " buffer " << kernel.operands[instruction.index].buffer;
      if (instruction.op == Op::kCast) text << ' ' << instruction.dtype;
      text << '\n';
    }
  };
  text << "// Lanes run " << (across_rows ? "across rows" : "along a row") << ".\n";
  for (int phase = 0; phase <= kernel.passes; ++phase) {
    if (!row_steps[phase].empty()) text << "for each row:\n";
    list(row_steps[phase]);
    if (phase == kernel.passes) break;
    text << "for each element:\n";
    list(passes[phase]);
  }
  for (const FusedStore& store : kernel.stores) {
    text << "store r" << register_of[store.value] << " in buffer "
         << kernel.operands[store.operand].buffer << '\n';
  }
  return text.str();
}

}  // namespace trine::cpu
