#include "expr/column_sums.h"

#include <algorithm>
#include <optional>
#include <utility>

namespace trine {
namespace {

FusedOperand transposed(FusedOperand operand) {
  std::swap(operand.kept_strides, operand.reduced_strides);
  return operand;
}

bool sums_columns_of(const FusedKernel& columns, const FusedKernel& rows) {
  const std::vector<int> sums = columns.reductions();
  return columns.passes == 1 && columns.kept_is_inner && !rows.kept_is_inner &&
         rows.partial_rows == 0 && rows.reduced.size() == 1 && columns.kept == rows.reduced &&
         columns.reduced == rows.kept && !sums.empty() &&
         std::ranges::all_of(sums, [&](int id) { return columns.code[id].op == Op::kSum; });
}

int add_operand(FusedKernel& kernel, const FusedOperand& operand) {
  kernel.operands.push_back(operand);
  return static_cast<int>(kernel.operands.size()) - 1;
}

int add_instruction(FusedKernel& kernel, const Instruction& instruction) {
  kernel.code.push_back(instruction);
  return static_cast<int>(kernel.code.size()) - 1;
}

// The value that a load of this view would give, which the kernel may already have. There is none
// if the kernel writes the buffer through another view.
std::optional<int> value_of(FusedKernel& kernel, const FusedOperand& view) {
  for (const FusedStore& store : kernel.stores) {
    const FusedOperand& written = kernel.operands[store.operand];
    if (written.buffer != view.buffer) continue;
    return written == view ? std::optional(store.value) : std::nullopt;
  }
  for (int id = 0; id < std::ssize(kernel.code); ++id) {
    if (kernel.code[id].op == Op::kLoad && kernel.operands[kernel.code[id].index] == view)
      return id;
  }
  return add_instruction(kernel, {.op = Op::kLoad,
                                  .index = add_operand(kernel, view),
                                  .per_row = view.reduced_strides[0] == 0});
}

// Whether an output that replaces an argument could be written at one position of the domain and
// read at another. The two would then have the same strides in a different order.
bool may_race(const FusedKernel& kernel, const FusedOperand& output) {
  const auto strides = [](const FusedOperand& view) {
    Dims all = view.kept_strides;
    all.push_back(view.reduced_strides[0]);
    return all;
  };
  return std::ranges::any_of(kernel.operands, [&](const FusedOperand& view) {
    return strides(view) != strides(output) &&
           std::ranges::is_permutation(strides(view), strides(output));
  });
}

// The view of partial sums that `rows` writes.
FusedOperand partial_sums(const FusedKernel& rows, int buffer) {
  FusedOperand view{.buffer = buffer, .aligned = true, .reduced_strides = {1}};
  while (view.kept_strides.size() < rows.kept.size()) view.kept_strides.push_back(0);
  return view;
}

// `rows` with the work that `columns` does before its sums are known. The partial sums go to
// consecutive buffers.
std::optional<FusedKernel> merged(FusedKernel rows, const FusedKernel& columns, int buffer) {
  std::vector<int> moved(columns.code.size());
  for (int id = 0; id < std::ssize(columns.code); ++id) {
    Instruction instruction = columns.code[id];
    if (instruction.phase > 0) continue;
    if (instruction.op == Op::kLoad) {
      const std::optional<int> value =
          value_of(rows, transposed(columns.operands[instruction.index]));
      if (!value) return std::nullopt;
      moved[id] = *value;
      continue;
    }
    instruction.per_row = true;
    for (int i = 0; i < arity_of(instruction.op); ++i) {
      const Instruction& input = rows.code[instruction.inputs[i] = moved[instruction.inputs[i]]];
      instruction.per_row = instruction.per_row && input.per_row;
      instruction.phase = std::max(instruction.phase, input.phase);
    }
    moved[id] = add_instruction(rows, instruction);
  }
  const auto store = [&](int value, const FusedOperand& view, bool sums_rows) {
    rows.passes = std::max(rows.passes, rows.code[moved[value]].phase + 1);
    rows.stores.push_back({moved[value], add_operand(rows, view), false, sums_rows});
  };
  for (const FusedStore& result : columns.stores) {
    if (result.per_row) continue;
    const FusedOperand view = transposed(columns.operands[result.operand]);
    if (may_race(rows, view)) return std::nullopt;
    store(result.value, view, false);
  }
  for (const int id : columns.reductions())
    store(columns.code[id].inputs[0], partial_sums(rows, buffer++), true);
  return rows;
}

// What is left of `columns`: its values for each column, with its sums taken from partial sums.
FusedKernel remainder(const FusedKernel& columns, int64_t partial_rows, int buffer) {
  FusedKernel rest{.kept = columns.kept, .reduced = {partial_rows}, .kept_is_inner = true};
  const auto keep_operand = [&](int index) {
    FusedOperand view = columns.operands[index];
    view.reduced_strides = {0};
    return add_operand(rest, view);
  };
  std::vector<int> kept(columns.code.size());
  for (int id = 0; id < std::ssize(columns.code); ++id) {
    Instruction instruction = columns.code[id];
    if (!instruction.per_row) continue;
    for (int& input : instruction.inputs) input = kept[input];
    if (instruction.op == Op::kLoad) instruction.index = keep_operand(instruction.index);
    if (instruction.op == Op::kSum) {
      const FusedOperand view{buffer++, DType::kF32, true, {1}, {columns.rows()}};
      instruction.inputs[0] =
          add_instruction(rest, {.op = Op::kLoad, .index = add_operand(rest, view)});
    }
    kept[id] = add_instruction(rest, instruction);
  }
  for (const FusedStore& result : columns.stores) {
    if (result.per_row)
      rest.stores.push_back({kept[result.value], keep_operand(result.operand), true});
  }
  return rest;
}

}  // namespace

void merge_column_sums(Schedule& schedule,
                       const std::function<int64_t(const FusedKernel&)>& partial_rows) {
  for (size_t i = 1; i < schedule.kernels.size(); ++i) {
    FusedKernel& rows = schedule.kernels[i - 1];
    FusedKernel& columns = schedule.kernels[i];
    if (!sums_columns_of(columns, rows)) continue;
    const int buffer = schedule.first_temporary + static_cast<int>(schedule.temporary_bytes.size());
    std::optional<FusedKernel> both = merged(rows, columns, buffer);
    const int64_t partial = both ? partial_rows(*both) : 0;
    if (!both || partial == 0 || partial * kRowsPerPartialSum > rows.rows()) continue;
    const size_t bytes = partial * columns.rows() * sizeof(float);
    if (bytes > kMostPartialBytes) continue;
    schedule.temporary_bytes.insert(schedule.temporary_bytes.end(), columns.reductions().size(),
                                    bytes);
    rows = std::move(*both);
    rows.partial_rows = partial;
    columns = remainder(columns, partial, buffer);
  }
}

}  // namespace trine
