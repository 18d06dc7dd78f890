#include <algorithm>
#include <sstream>

#include "core/check.h"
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

void append_layout(const Tensor& tensor, std::vector<int64_t>& key) {
  const bool aligned = reinterpret_cast<uintptr_t>(tensor.data()) % 16 == 0;
  key.push_back(static_cast<int>(tensor.dtype()) * 32 + tensor.rank() * 2 + int{aligned});
  key.insert(key.end(), tensor.shape().begin(), tensor.shape().end());
  key.insert(key.end(), tensor.strides().begin(), tensor.strides().end());
}

size_t aligned_size(size_t bytes) { return round_up(bytes, kScratchAlignment); }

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
  return with_alignment_slack(temporary_bytes + working_bytes);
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
  for (const size_t bytes : plan.schedule.temporary_bytes)
    plan.temporary_bytes += aligned_size(bytes);
  for (const FusedKernel& kernel : plan.schedule.kernels) {
    plan.programs.push_back(Backend::of(context).expr().prepare_fused(kernel));
    plan.working_bytes = std::max(plan.working_bytes, plan.programs.back()->scratch_bytes());
  }
  return plan;
}

std::shared_ptr<const FusedPlan> FusedFunction::plan(const Context& context,
                                                     const std::vector<FusedArgument>& arguments,
                                                     const std::vector<Tensor>& outputs) const {
  std::vector<int64_t> key;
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
  return plans_[std::move(key)] = std::move(made);
}

void FusedFunction::run(const Context& context, const FusedPlan& plan,
                        const std::vector<FusedArgument>& arguments,
                        const std::vector<Tensor>& outputs, Scratch scratch) const {
  static_assert(kMaxArguments + kMaxResults <= OpCheck::kMaxTensors);
  OpCheck check(graph_.name.c_str(), context.device());
  std::vector<void*> pointers(arguments.size());
  pointers.reserve(arguments.size() + outputs.size() + plan.schedule.temporary_bytes.size());
  std::vector<float> numbers = plan.schedule.numbers;
  for (int i = 0; i < graph_.arguments; ++i) {
    if (const auto* tensor = std::get_if<Tensor>(&arguments[i])) {
      check.floats(argument_name(i), *tensor);
      pointers[i] = tensor->data();
    } else {
      check.number();
      numbers[i] = std::get<float>(arguments[i]);
    }
  }
  for (int i = 0; i < std::ssize(outputs); ++i) {
    check.float_output(output_name(i), outputs[i], plan.schedule.may_overwrite[i]);
    pointers.push_back(outputs[i].data());
  }
  std::byte* memory = check.scratch(scratch, plan.temporary_bytes + plan.working_bytes);
  for (const size_t bytes : plan.schedule.temporary_bytes) {
    pointers.push_back(std::exchange(memory, memory + aligned_size(bytes)));
  }
  for (const auto& program : plan.programs) {
    Backend::of(context).expr().run_fused(*program, {pointers.data(), numbers.data(), memory});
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

// The size must also cover smaller tensors, which may be fused differently. It therefore assumes
// that every reduction needs a temporary.
size_t Fused::scratch(const Context& context, const std::vector<FusedArgument>& arguments) const {
  const Graph& graph = function_->graph();
  const std::vector<NodeType> types = infer_types(graph, arguments);
  size_t bytes = 0;
  int reductions = 0;
  for (size_t node = 0; node < types.size(); ++node) {
    if (!is_reduction(graph.nodes[node].operation.op)) continue;
    bytes +=
        aligned_size(Tensor(nullptr, DType::kF32, types[node].shape).elements() * sizeof(float));
    ++reductions;
  }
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
