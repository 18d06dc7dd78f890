#include <algorithm>
#include <set>
#include <sstream>

#include "core/check.h"
#include "core/stack_arena.h"
#include "expr/column_sums.h"
#include "expr/grouping.h"
#include "ops/fused_function.h"
#include "runtime/backend.h"

namespace trine {
namespace {

using detail::FusedFunction;
using detail::FusedPlan;

// A full plan cache is simply cleared. Plans are cheap to rebuild, because compiled kernels are
// cached separately.
constexpr size_t kMaxPlans = 256;

std::vector<std::string> numbered(const char* before, int count, const char* after) {
  std::vector<std::string> names(count);
  for (int i = 0; i < count; ++i) names[i] = concat(before, i, after);
  return names;
}

void append_layout(const Tensor& tensor, std::pmr::vector<int64_t>& key) {
  const bool aligned = reinterpret_cast<uintptr_t>(tensor.data()) % 16 == 0;
  key.push_back(static_cast<int>(tensor.dtype()) * 32 + tensor.rank() * 2 + int{aligned});
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    key.push_back(tensor.size(axis));
    key.push_back(tensor.stride(axis));
  }
}

size_t aligned_size(size_t bytes) { return round_up(bytes, kScratchAlignment); }

// The bound must also cover smaller tensors, which may be fused differently. It therefore assumes
// that every reduction needs a temporary, and that no two share memory.
size_t temporaries_bound(const Graph& graph, const std::vector<NodeType>& types, Device device) {
  const auto bytes_of = [&](size_t node) {
    return Tensor(nullptr, DType::kF32, types[node].shape).elements() * sizeof(float);
  };
  size_t bytes = 0;
  size_t largest = 0;
  size_t partial_sums = 0;
  std::set<std::pair<int, unsigned>> directions;
  for (size_t node = 0; node < types.size(); ++node) {
    const auto& [operation, inputs] = graph.nodes[node];
    largest = std::max(largest, bytes_of(node));
    if (!is_reduction(operation.op)) continue;
    bytes += aligned_size(bytes_of(node));
    directions.emplace(types[inputs[0]].shape.size(), types[node].reduced_axes);
    if (operation.op == Op::kSum && types[node].shape.size() > 0) {
      partial_sums +=
          aligned_size(std::min(bytes_of(inputs[0]) / kRowsPerPartialSum, kMostPartialBytes));
    }
  }
  if (device.is_cuda() && directions.size() > 1) bytes += partial_sums;
  const std::vector<bool> checkpoints = find_checkpoints(graph, types);
  return bytes + std::ranges::count(checkpoints, true) * aligned_size(largest);
}

}  // namespace

const char* detail::argument_name(int index) {
  static const std::vector<std::string> kNames = numbered("argument ", kMaxArguments, "");
  return kNames.at(index).c_str();
}

const char* detail::output_name(int index) {
  static const std::vector<std::string> kNames = numbered("out[", kMaxResults, "]");
  return kNames.at(index).c_str();
}

size_t FusedPlan::scratch_bytes() const {
  return with_alignment_slack(offsets.back() + working_bytes);
}

Fused FusedFunction::wrap(Graph graph) {
  Fused fused("", 0, {Expr(0)});
  fused.function_ = std::make_shared<const FusedFunction>(std::move(graph));
  return fused;
}

FusedPlan FusedFunction::make_plan(const Context& context,
                                   const std::vector<FusedArgument>& arguments,
                                   const std::vector<Tensor>& outputs) const {
  const std::vector<NodeType> types = infer_types(graph_, arguments);
  const OpCheck check(graph_.name.c_str(), context.device());
  if (outputs.size() != graph_.results.size()) {
    check.fail("out must be ", graph_.results.size(), " arrays, got ", outputs.size());
  }
  for (int i = 0; i < std::ssize(outputs); ++i) {
    check.shape(output_name(i), outputs[i], types[graph_.results[i]].shape, "the result's shape");
  }

  FusedPlan plan{make_schedule(graph_, types, arguments, outputs)};
  for (const int node : graph_.results) plan.is_index.push_back(types[node].dtype == DType::kI32);
  merge_column_sums(plan.schedule, [&](const FusedKernel& kernel) {
    return Backend::of(context).expr().partial_rows(kernel);
  });
  plan.offsets = place_temporaries(plan.schedule, kScratchAlignment);
  for (const FusedKernel& kernel : plan.schedule.kernels) {
    plan.programs.push_back(Backend::of(context).expr().prepare_fused(kernel));
    plan.working_bytes = std::max(plan.working_bytes, plan.programs.back()->scratch_bytes());
  }
  return plan;
}

std::shared_ptr<const FusedPlan> FusedFunction::plan(const Context& context,
                                                     const std::vector<FusedArgument>& arguments,
                                                     const std::vector<Tensor>& outputs) const {
  StackArena arena;
  std::pmr::vector<int64_t> key(&arena);
  key.reserve(64);
  key.push_back(Backend::of(context).expr().variant());
  key.push_back(std::ssize(arguments));
  for (const FusedArgument& argument : arguments) {
    if (const auto* tensor = std::get_if<Tensor>(&argument)) {
      append_layout(*tensor, key);
    } else {
      key.push_back(-1);
    }
  }
  for (const Tensor& output : outputs) append_layout(output, key);

  const std::scoped_lock lock(mutex_);
  if (const auto found = plans_.find(key); found != plans_.end()) return found->second;
  if (plans_.size() >= kMaxPlans) plans_.clear();
  auto made = std::make_shared<const FusedPlan>(make_plan(context, arguments, outputs));
  return plans_[key] = std::move(made);
}

void FusedFunction::run(const Context& context, const FusedPlan& plan,
                        const std::vector<FusedArgument>& arguments,
                        const std::vector<Tensor>& outputs, Scratch scratch) const {
  static_assert(kMaxArguments + kMaxResults <= OpCheck::kMaxTensors);
  OpCheck check(graph_.name.c_str(), context.device());
  StackArena arena;
  std::pmr::vector<void*> pointers(&arena);
  pointers.reserve(arguments.size() + outputs.size() + plan.offsets.size());
  pointers.resize(arguments.size());
  std::pmr::vector<float> numbers(plan.schedule.numbers.begin(), plan.schedule.numbers.end(),
                                  &arena);
  for (int i = 0; i < graph_.arguments; ++i) {
    if (const auto* tensor = std::get_if<Tensor>(&arguments[i])) {
      check.typed(argument_name(i), *tensor, tensor->dtype());  // The plan has accepted it.
      pointers[i] = tensor->data();
    } else {
      check.number();
      numbers[i] = std::get<float>(arguments[i]);
    }
  }
  for (int i = 0; i < std::ssize(outputs); ++i) {
    if (plan.is_index[i]) {
      check.typed_output(output_name(i), outputs[i], DType::kI32);
    } else {
      check.float_output(output_name(i), outputs[i], plan.schedule.may_overwrite[i]);
    }
    pointers.push_back(outputs[i].data());
  }
  std::byte* memory = check.scratch(scratch, plan.offsets.back() + plan.working_bytes);
  for (const size_t offset : plan.offsets) pointers.push_back(memory + offset);
  const FusedBuffers buffers{pointers.data(), numbers.data(), memory + plan.offsets.back()};
  for (const auto& program : plan.programs) {
    Backend::of(context).expr().run_fused(*program, buffers);
  }
}

Fused::Fused(const std::string& name, int arguments, const std::vector<Expr>& results)
    : function_(std::make_shared<const FusedFunction>(Graph(name, arguments, results))) {}

std::vector<Tensor> Fused::results(const std::vector<FusedArgument>& arguments) const {
  const std::vector<NodeType> types = infer_types(function_->graph(), arguments);
  std::vector<Tensor> forms;
  for (const int node : function_->graph().results) {
    forms.emplace_back(nullptr, types[node].dtype.value_or(DType::kF32), types[node].shape);
  }
  return forms;
}

size_t Fused::scratch(const Context& context, const std::vector<FusedArgument>& arguments) const {
  const Graph& graph = function_->graph();
  const std::vector<NodeType> types = infer_types(graph, arguments);
  const auto reductions = static_cast<int>(std::ranges::count_if(
      graph.nodes, [](const Graph::Node& node) { return is_reduction(node.operation.op); }));
  size_t bytes = temporaries_bound(graph, types, context.device());
  // A node becomes at most one per-row and one per-element instruction, except in rare cases, which
  // the actual plan below covers for these shapes.
  bytes +=
      Backend::of(context).expr().fused_scratch(2 * static_cast<int>(types.size()), reductions);
  return std::max(with_alignment_slack(bytes),
                  function_->plan(context, arguments, results(arguments))->scratch_bytes());
}

void Fused::operator()(const Context& context, const std::vector<FusedArgument>& arguments,
                       const std::vector<Tensor>& outputs, Scratch scratch) const {
  function_->run(context, *function_->plan(context, arguments, outputs), arguments, outputs,
                 scratch);
}

std::string Fused::explain(const Context& context,
                           const std::vector<FusedArgument>& arguments) const {
  const auto plan = function_->plan(context, arguments, results(arguments));
  const size_t count = plan->programs.size();
  std::ostringstream text;
  text << count << (count == 1 ? " kernel" : " kernels") << " for " << function_->graph().name
       << " on " << context.description() << ", with " << plan->scratch_bytes()
       << " bytes of scratch\n";
  for (size_t i = 0; i < count; ++i) {
    const FusedKernel& kernel = plan->schedule.kernels[i];
    text << "\n// Kernel " << i << ": rows " << kernel.kept << ", elements " << kernel.reduced
         << ", passes " << kernel.passes << '\n'
         << plan->programs[i]->source();
  }
  return text.str();
}

}  // namespace trine
