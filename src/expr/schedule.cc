#include "expr/schedule.h"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <map>
#include <numeric>
#include <tuple>
#include <utility>

#include "core/arithmetic.h"
#include "expr/grouping.h"

namespace trine {
namespace {

// A load or a store, with a stride for each domain axis, before the axes are reordered and
// coalesced.
struct Access {
  int buffer;
  Span span;
  bool is_store;
  std::array<int64_t, kMaxRank> strides;
};

bool is_half(DType dtype) { return dtype == DType::kF16 || dtype == DType::kBF16; }

// The state that all the kernels of a schedule share while they are lowered.
struct Call {
  int temporary_for(int node) {
    const auto [place, is_new] = temporaries.emplace(node, static_cast<int>(buffers.size()));
    if (is_new) buffers.emplace_back(nullptr, DType::kF32, types[node].shape);
    return place->second;
  }

  // An element count is passed as a run-time scalar, so that a new size does not force a recompile.
  int number_for(int node) {
    const Dims& shape = types[graph.nodes[node].inputs[0]].shape;
    int64_t count = 1;
    for (int axis = 0; axis < shape.size(); ++axis) {
      if ((types[node].reduced_axes >> axis & 1U) != 0) count *= shape[axis];
    }
    numbers.push_back(static_cast<float>(count));
    return static_cast<int>(numbers.size()) - 1;
  }

  // The view of FusedOperand::kOffsets that holds the values of a Shaping::kIndex.
  Tensor indices_for(int node) const {
    const Dims& shape = types[node].shape;
    Dims strides = shape;
    int64_t count = 1;
    for (int axis = shape.size() - 1; axis >= 0; --axis) {
      const bool counts = (types[node].reduced_axes >> axis & 1U) != 0;
      strides[axis] = counts ? std::exchange(count, count * shape[axis]) : 0;
    }
    return {nullptr, DType::kI32, shape, strides, {}};
  }

  const Graph& graph;
  const std::vector<NodeType>& types;
  const std::vector<FusedArgument>& arguments;
  Grouping grouping;
  std::vector<float> numbers;
  std::vector<Tensor> buffers{};
  std::map<int, int> temporaries{};  // Maps a stored node to its buffer.
};

// Lowers one fusion group to a FusedKernel.
class Lowering {
 public:
  Lowering(Call& call, int id) : call_(call), id_(id), group_(call.grouping.groups[id]) {
    for (const auto [index, span] : group_.results) {
      store(call.graph.results[index], span, call.graph.arguments + index);
    }
    for (const int node : group_.reductions) {
      if (call.temporaries.contains(node)) store(node, group_.kept(), call.temporary_for(node));
    }
    for (const auto [node, span] : group_.checkpoints) store(node, span, call.temporary_for(node));
    order_axes();
  }

  const FusedKernel& kernel() const { return kernel_; }
  const std::vector<Access>& accesses() const { return accesses_; }

 private:
  // With no reductions the whole domain is one row.
  Span along_row() const { return group_.reduced != 0 ? group_.reduced : group_.whole(); }

  int add_access(int buffer, Span span, bool is_store) {
    return add_access(buffer, call_.buffers[buffer], span, is_store);
  }

  int add_access(int buffer, const Tensor& tensor, Span span, bool is_store) {
    Access access{buffer, span, is_store, {}};
    for (int axis = 0; axis < tensor.rank(); ++axis) {
      if (tensor.size(axis) == 1) continue;
      access.strides.at(std::countr_zero(span)) = tensor.stride(axis);
      span &= span - 1;
    }
    accesses_.push_back(access);
    const bool aligned =
        buffer != FusedOperand::kOffsets && reinterpret_cast<uintptr_t>(tensor.data()) % 16 == 0;
    kernel_.operands.push_back({buffer, tensor.dtype(), aligned});
    return static_cast<int>(accesses_.size()) - 1;
  }

  void store(int node, Span span, int buffer) {
    const int value = lower(node, span);
    const bool per_row = span != group_.whole();
    if (!per_row) kernel_.passes = std::max(kernel_.passes, kernel_.code[value].phase + 1);
    kernel_.stores.push_back({value, add_access(buffer, span, true), per_row});
  }

  int lower(int node, Span span) {
    if (const auto seen = lowered_.find({node, span}); seen != lowered_.end()) return seen->second;
    const auto& [operation, inputs] = call_.graph.nodes[node];
    const int owner = call_.grouping.owners[node];
    const bool is_stored = owner >= 0 && owner != id_;
    const bool changes_nothing = is_reduction(operation.op)
                                     ? owner < 0
                                     : operation.op == Op::kStopGradient ||
                                           (operation.op == Op::kCast && !is_half(operation.dtype));
    if (changes_nothing && !is_stored) return lower_input(node, span, 0);

    Instruction instruction{.op = operation.op,
                            .index = operation.argument,
                            .constant = std::bit_cast<float>(operation.constant_bits),
                            .dtype = operation.dtype,
                            .per_row = (span & along_row()) == 0};
    if (owner == id_ && is_reduction(operation.op)) {
      instruction.inputs[0] = lower(inputs[0], group_.whole());
      instruction.phase = kernel_.code[instruction.inputs[0]].phase + 1;
      kernel_.passes = std::max(kernel_.passes, instruction.phase);
    } else if (is_stored || (operation.op == Op::kArgument &&
                             std::holds_alternative<Tensor>(call_.arguments[operation.argument]))) {
      instruction.op = Op::kLoad;
      instruction.index =
          add_access(is_stored ? call_.temporary_for(node) : operation.argument, span, false);
    } else if (operation.shaping == Shaping::kCount) {
      instruction.op = Op::kArgument;
      instruction.index = call_.number_for(node);
    } else if (operation.shaping == Shaping::kIndex) {
      instruction.op = Op::kLoad;
      instruction.index = add_access(FusedOperand::kOffsets, call_.indices_for(node), span, false);
    } else {
      for (int i = 0; i < arity_of(operation.op); ++i) {
        instruction.inputs[i] = lower_input(node, span, i);
        instruction.phase = std::max(instruction.phase, kernel_.code[instruction.inputs[i]].phase);
      }
    }
    kernel_.code.push_back(instruction);
    return lowered_[{node, span}] = static_cast<int>(kernel_.code.size()) - 1;
  }

  // As in NumPy and PyTorch, a number is compared with an f16 or bf16 value in that dtype. The
  // value may be an intermediate in f32, such as a clamp that gave this very number, so it is
  // rounded too.
  int lower_input(int node, Span span, int i) {
    const auto& [operation, inputs] = call_.graph.nodes[node];
    const int value = lower(inputs[i], input_span(call_.graph, call_.types, node, span, i));
    if (!is_comparison(operation.op)) return value;
    const int number = call_.types[inputs[0]].is_number ? 0 : 1;
    const DType dtype = call_.types[inputs[1 - number]].dtype.value_or(DType::kF32);
    if (!call_.types[inputs[number]].is_number || !is_half(dtype)) return value;
    if (i != number && call_.graph.nodes[inputs[i]].operation.op == Op::kArgument) return value;
    Instruction rounded = kernel_.code[value];
    rounded.op = Op::kCast;
    rounded.inputs = {value};
    rounded.dtype = dtype;
    kernel_.code.push_back(rounded);
    return static_cast<int>(kernel_.code.size()) - 1;
  }

  // Chooses the loop order. For locality it follows the strides of the operand that spans the most
  // axes, and prefers a store to a load.
  void order_axes() {
    const Access& leader = *std::ranges::max_element(accesses_, {}, [](const Access& access) {
      return std::pair(std::ranges::count_if(access.strides, std::identity()), access.is_store);
    });
    std::vector<int> axes(group_.domain.size());
    std::iota(axes.begin(), axes.end(), 0);
    std::ranges::stable_sort(axes, std::greater(), [&](int axis) {
      return leader.strides[axis] == 0 ? INT64_MAX : std::abs(leader.strides[axis]);
    });
    kernel_.kept_is_inner = !axes.empty() && (along_row() >> axes.back() & 1U) == 0;
    merge_axes(axes, ~along_row(), kernel_.kept, &FusedOperand::kept_strides);
    merge_axes(axes, along_row(), kernel_.reduced, &FusedOperand::reduced_strides);
  }

  // Appends the axes in `side`, which are the kept or the reduced ones, to `sizes`. Adjacent axes
  // are coalesced if every operand is contiguous across them.
  void merge_axes(const std::vector<int>& axes, Span side, Dims& sizes,
                  Dims FusedOperand::* strides) {
    int previous = -1;
    for (const int axis : axes) {
      if ((side >> axis & 1U) == 0) continue;
      const int64_t size = group_.domain[axis];
      const bool joins = previous >= 0 && std::ranges::all_of(accesses_, [&](const Access& access) {
                           return access.strides[previous] == access.strides[axis] * size;
                         });
      if (!joins) add_axis(sizes, strides);
      sizes[sizes.size() - 1] *= size;
      for (size_t i = 0; i < accesses_.size(); ++i) {
        (kernel_.operands[i].*strides)[sizes.size() - 1] = accesses_[i].strides[axis];
      }
      previous = axis;
    }
    if (previous < 0) add_axis(sizes, strides);
  }

  void add_axis(Dims& sizes, Dims FusedOperand::* strides) {
    sizes.push_back(1);
    for (FusedOperand& operand : kernel_.operands) (operand.*strides).push_back(0);
  }

  Call& call_;
  int id_;
  const Group& group_;
  FusedKernel kernel_;
  std::vector<Access> accesses_;  // One for each operand.
  std::map<std::pair<int, Span>, int> lowered_;
};

}  // namespace

Schedule make_schedule(const Graph& graph, const std::vector<NodeType>& types,
                       const std::vector<FusedArgument>& arguments,
                       const std::vector<Tensor>& outputs) {
  Call call{graph, types, arguments, group_nodes(graph, types),
            std::vector<float>(arguments.size())};
  for (const FusedArgument& argument : arguments) {
    const auto* tensor = std::get_if<Tensor>(&argument);
    call.buffers.push_back(tensor != nullptr ? *tensor : Tensor());
  }
  call.buffers.insert(call.buffers.end(), outputs.begin(), outputs.end());
  const size_t first_temporary = call.buffers.size();

  Schedule schedule;
  schedule.first_temporary = static_cast<int>(first_temporary);
  schedule.may_overwrite.resize(outputs.size());
  // The mask of arguments that later kernels read. Bits past the last argument start set, so that
  // they never appear in may_overwrite.
  uint64_t read_later = graph.arguments < kMaxArguments ? ~uint64_t{0} << graph.arguments : 0;
  // Groups are lowered in reverse, so that each kernel knows which of its reductions the later ones
  // load, and which arguments they still read.
  for (auto id = static_cast<int>(call.grouping.groups.size()) - 1; id >= 0; --id) {
    const Lowering lowering(call, id);
    const auto read_here = [&](auto matters) {
      uint64_t read = 0;
      for (const Access& access : lowering.accesses()) {
        if (access.buffer >= 0 && access.buffer < graph.arguments && matters(access))
          read |= uint64_t{1} << access.buffer;
      }
      return read;
    };
    // An output may overwrite an argument if no later kernel reads that argument, and this kernel
    // reads each element only at the position where it writes it.
    for (const Group::Result& result : call.grouping.groups[id].results) {
      schedule.may_overwrite[result.index] =
          ~(read_later | read_here([&](const Access& load) { return load.span != result.span; }));
    }
    read_later |= read_here([](const Access&) { return true; });

    const FusedKernel& kernel = lowering.kernel();
    if (kernel.rows() > 0 && (kernel.row_length() > 0 || call.grouping.groups[id].reduced != 0)) {
      schedule.kernels.push_back(kernel);
    }
  }
  std::ranges::reverse(schedule.kernels);
  schedule.numbers = std::move(call.numbers);
  for (size_t buffer = first_temporary; buffer < call.buffers.size(); ++buffer) {
    schedule.temporary_bytes.push_back(call.buffers[buffer].elements() * sizeof(float));
  }
  return schedule;
}

std::vector<size_t> place_temporaries(const Schedule& schedule, size_t alignment) {
  const size_t count = schedule.temporary_bytes.size();
  const auto for_each_use = [&](const auto& body) {
    for (size_t kernel = 0; kernel < schedule.kernels.size(); ++kernel) {
      for (const FusedOperand& operand : schedule.kernels[kernel].operands) {
        if (operand.buffer >= schedule.first_temporary)
          body(kernel, operand.buffer - schedule.first_temporary);
      }
    }
  };
  std::vector<size_t> last_use(count);
  for_each_use([&](size_t kernel, int temporary) { last_use[temporary] = kernel; });

  std::vector<size_t> offsets(count + 1);
  std::vector<bool> is_placed(count);
  std::multimap<size_t, int> live;  // The temporaries that hold memory, by their offsets.
  const auto bytes = [&](int index) {
    return round_up(schedule.temporary_bytes[index], alignment);
  };
  for_each_use([&](size_t kernel, int temporary) {
    if (is_placed[temporary]) return;
    std::erase_if(live, [&](const auto& other) { return last_use[other.second] < kernel; });
    size_t& offset = offsets[temporary];
    for (const auto& [begin, other] : live) {
      if (offset + bytes(temporary) <= begin) break;
      offset = std::max(offset, begin + bytes(other));
    }
    live.emplace(offset, temporary);
    is_placed[temporary] = true;
    offsets.back() = std::max(offsets.back(), offset + bytes(temporary));
  });
  return offsets;
}

}  // namespace trine
