// Random graphs against float64. Each element carries a bound on the error of computing it in f32.
// A step that leaves more than a few elements in doubt is dropped, so a mismatch is a bug.
#include <algorithm>
#include <cmath>
#include <deque>

#include "core/floats.h"
#include "harness/fused.h"
#include "harness/property.h"

namespace trine::test {
namespace {

constexpr double kStepError = 0x1p-20;

struct Step {
  const char* name;
  int arity;
  Expr (*formula)(const Expr&, const Expr&, const Expr&);
  double (*exact)(double, double, double);
};

// So that one text serves the formula and the reference.
using std::abs, std::erf, std::exp, std::log, std::pow, std::sqrt, std::tanh;
using trine::maximum, trine::minimum, trine::rsqrt, trine::sigmoid, trine::where;
double rsqrt(double x) { return 1 / sqrt(x); }
double sigmoid(double x) { return 1 / (1 + exp(-x)); }
double maximum(double a, double b) { return std::max(a, b); }
double minimum(double a, double b) { return std::min(a, b); }
double where(bool condition, double a, double b) { return condition ? a : b; }

template <DType kType>
Expr round_to(const Expr& x) {
  return x.astype(kType);
}
template <DType kType>
double round_to(double x) {
  return static_cast<float>(std::conditional_t<kType == DType::kF16, F16, BF16>(float(x)));
}

#define STEP(arity, text)                                                              \
  Step {                                                                               \
    #text, arity,                                                                      \
        [](const Expr& a, [[maybe_unused]] const Expr& b,                              \
           [[maybe_unused]] const Expr& c) -> Expr { return text; },                   \
        [](double a, [[maybe_unused]] double b, [[maybe_unused]] double c) -> double { \
          return text;                                                                 \
        }                                                                              \
  }

const Step kSteps[] = {
    STEP(2, a + b),
    STEP(2, a - b),
    STEP(2, (a * b)),
    STEP(2, a / (abs(b) + 1)),
    STEP(2, pow(abs(a) + 1, tanh(b))),
    STEP(2, maximum(a, b)),
    STEP(2, minimum(a, b)),
    STEP(2, a <= b),
    STEP(1, -a),
    STEP(1, 1.5F - a * 0.25F),
    STEP(1, pow(a, 2)),
    STEP(1, exp(a)),
    STEP(1, log(abs(a) + 2)),
    STEP(1, sqrt(abs(a) + 0.5F)),
    STEP(1, rsqrt(a* a + 1)),
    STEP(1, tanh(a)),
    STEP(1, sigmoid(a)),
    STEP(1, erf(a)),
    STEP(1, round_to<DType::kF16>(a)),
    STEP(1, round_to<DType::kBF16>(a)),
    STEP(3, a* b + c),
    STEP(3, where(a > b, a* c, b)),
};
constexpr int kBinarySteps = 8;  // They come first.

struct Node {
  Expr formula;
  Values exact, bound;
};

// For each element of `whole`, the index of the one that `part` broadcasts to it.
std::vector<int64_t> sources(const Dims& part, const Dims& whole) {
  std::vector<int64_t> indices{0}, next;
  for (int axis = 0; axis < whole.size(); ++axis, indices.swap(next), next.clear()) {
    const int own = axis - whole.size() + part.size();
    const int64_t size = own < 0 ? 1 : part[own];
    for (const int64_t outer : indices) {
      for (int64_t i = 0; i < whole[axis]; ++i) next.push_back(outer * size + (size > 1 ? i : 0));
    }
  }
  return indices;
}

std::optional<Dims> broadcast(Dims longer, Dims shorter) {
  if (longer.size() < shorter.size()) std::swap(longer, shorter);
  for (int axis = 0; axis < shorter.size(); ++axis) {
    int64_t& size = longer[longer.size() - shorter.size() + axis];
    if (size != 1 && shorter[axis] != 1 && size != shorter[axis]) return {};
    size = std::max(size, shorter[axis]);
  }
  return longer;
}

class Graph {
 public:
  explicit Graph(Draw& draw) : draw_(draw) {
    // The largest have rows that are split among threads or blocks.
    const bool large = draw.one_in(12);
    Dims shape = draw.split(large ? draw.integer(50'000, 300'000) : 1 + draw.size(8000),
                            draw.one_of({1, 2, 2, 2, 3, 3, 4, large ? 2 : 8}));
    if (int64_t& last = shape[shape.size() - 1]; last > 8 && draw.one_in(2)) last -= last % 8;
    most_elements_ = std::max<int64_t>(Tensor(nullptr, DType::kF32, shape).elements(), 20'000);
    add_tensor(shape);
    for (int64_t count = draw.integer(0, 3); count > 0; --count) add_beside(shape);
    const int64_t count = std::ssize(nodes_) + draw.integer(1, large ? 3 : 10);
    while (std::ssize(nodes_) < count) try_step();
  }

  testing::AssertionResult check() {
    std::vector<const Node*> results{&nodes_.back()};
    for (int64_t count = draw_.size(3); count > 0; --count) results.push_back(&nodes_[any()]);
    std::vector<Expr> formulas;
    std::deque<TestTensor> outs;
    for (const Node* node : results) {
      formulas.push_back(node->formula);
      outs.push_back(output_for(*node));
    }
    call_fused(draw_.context, Fused("drawn", static_cast<int>(arguments_.size()), formulas),
               arguments_, {outs.begin(), outs.end()});
    for (size_t i = 0; i < results.size(); ++i) {
      if (auto result = matches(outs[i], *results[i]); !result) return result << " in result " << i;
    }
    return testing::AssertionSuccess();
  }

 private:
  static testing::AssertionResult matches(const TestTensor& out, const Node& node) {
    const DType dtype = out.view().dtype();
    Values actual = out.read();
    for (int64_t i = 0; i < actual.size(); ++i) {
      const double bound = node.bound.data[i];
      actual.data[i] -= std::clamp(actual.data[i] - node.exact.data[i], -bound, bound);
    }
    return near(actual, node.exact, tolerance(dtype));
  }

  int64_t any() { return draw_.integer(0, std::ssize(nodes_) - 1); }

  void add_argument(const FusedArgument& argument, const Values& values) {
    nodes_.push_back({Expr::argument(static_cast<int>(arguments_.size())), values,
                      Values::filled(values.shape, 0)});
    arguments_.push_back(argument);
  }

  void add_tensor(const Dims& shape) {
    const DType dtype = draw_.float_type();
    Values values = draw_.normal(shape, DType::kF32);
    for (double& value : values.data) value += 0.5;
    const Input input =
        draw_.input(concat("%", nodes_.size(), " is ", dtype, " ", shape), values.rounded(dtype));
    const TestTensor& tensor = tensors_.emplace_back(draw_.place(input, dtype));
    if (input.layout.repeated == 0) replaceable_.push_back(&tensor);
    add_argument(tensor.view(), input.values);
  }

  void add_beside(const Dims& whole) {
    if (draw_.one_in(6)) {
      const Values number = draw_.normal({}, DType::kF32);
      draw_.note("%", nodes_.size(), " is ", number.data[0]);
      return add_argument(static_cast<float>(number.data[0]), number);
    }
    Dims shape;
    for (auto axis = static_cast<int>(draw_.size(whole.size())); axis < whole.size(); ++axis) {
      shape.push_back(draw_.one_in(4) ? 1 : whole[axis]);
    }
    add_tensor(shape);
  }

  TestTensor output_for(const Node& node) {
    const std::string name = concat("result %", &node - nodes_.data());
    const auto alike = std::ranges::find(replaceable_, node.exact.shape,
                                         [](const TestTensor* x) { return x->view().shape(); });
    if (reduces_ || alike == replaceable_.end() || draw_.one_in(2)) {
      return draw_.output(name, draw_.float_type(), node.exact.shape);
    }
    draw_.note(name, " replaces an argument");
    TestTensor argument = **alike;
    replaceable_.erase(alike);
    return argument;
  }

  void try_step() {
    // Mostly recent nodes, so that graphs are deep and not only wide.
    const int64_t source = std::max({any(), any(), any()});
    if (nodes_[source].exact.shape.size() == 0 || !draw_.one_in(4)) {
      return try_elementwise(kSteps[draw_.integer(0, std::size(kSteps) - 1)],
                             {source, any(), any()});
    }
    try_reduction(source);
    if (draw_.one_in(2)) {
      try_elementwise(kSteps[draw_.integer(0, kBinarySteps - 1)],
                      {source, std::ssize(nodes_) - 1, source});
    }
  }

  void try_elementwise(const Step& step, std::array<int64_t, 3> operands) {
    std::fill(operands.begin() + step.arity, operands.end(), operands[0]);
    const Node* inputs[] = {&nodes_[operands[0]], &nodes_[operands[1]], &nodes_[operands[2]]};
    std::optional<Dims> shape = Dims();
    for (const Node* input : inputs) shape = shape ? broadcast(*shape, input->exact.shape) : shape;
    if (!shape || Tensor(nullptr, DType::kF32, *shape).elements() > most_elements_) return;

    Node node{step.formula(inputs[0]->formula, inputs[1]->formula, inputs[2]->formula),
              Values::filled(*shape, 0), Values::filled(*shape, 0)};
    std::vector<int64_t> from[3];
    for (int k = 0; k < step.arity; ++k) from[k] = sources(inputs[k]->exact.shape, *shape);
    for (int64_t i = 0; i < node.exact.size(); ++i) {
      double x[3] = {}, doubt[3] = {};
      for (int k = 0; k < step.arity; ++k) {
        x[k] = inputs[k]->exact.data[from[k][i]];
        doubt[k] = inputs[k]->bound.data[from[k][i]];
      }
      const double exact = node.exact.data[i] = step.exact(x[0], x[1], x[2]);
      double bound = 0;
      for (int corner = 0; corner < 1 << step.arity && doubt[0] + doubt[1] + doubt[2] > 0;
           ++corner) {
        const auto at = [&](int k) {
          return x[k] + ((corner >> k & 1) != 0 ? doubt[k] : -doubt[k]);
        };
        bound = std::max(bound, abs(step.exact(at(0), at(1), at(2)) - exact));
      }
      // A step of several operations may cancel, so its error follows its inputs too.
      node.bound.data[i] = bound + kStepError * (abs(exact) + abs(x[2]) + 0.25);
    }
    accept(std::move(node), concat(step.name, " of ", testing::PrintToString(operands)));
  }

  void try_reduction(int64_t source) {
    const Node& input = nodes_[source];
    const Dims& shape = input.exact.shape;
    ReduceOptions options{.keepdims = !draw_.one_in(3)};
    const int64_t mask = draw_.one_in(2) ? 1 << draw_.integer(0, shape.size() - 1)
                                         : draw_.integer(0, (1 << shape.size()) - 1);
    Dims kept = shape, squeezed;
    for (int axis = 0; axis < shape.size(); ++axis) {
      const bool named = (mask >> axis & 1) != 0;
      if (named) options.axes.push_back(draw_.one_in(2) ? axis : axis - shape.size());
      if (named || mask == 0) {
        kept[axis] = 1;
      } else {
        squeezed.push_back(shape[axis]);
      }
    }
    enum Kind { kSum, kMean, kMax, kMin };
    const auto kind = static_cast<Kind>(draw_.integer(kSum, kMin));
    const Dims& result = options.keepdims ? kept : squeezed;
    Node node{
        (input.formula.*std::array{&Expr::sum, &Expr::mean, &Expr::max, &Expr::min}[kind])(options),
        Values::filled(result, std::array{0.0, 0.0, -kInf, kInf}[kind]), Values::filled(result, 0)};
    const double share = kind == kMean ? double(node.exact.size()) / double(input.exact.size()) : 1;
    const std::vector<int64_t> targets = sources(kept, shape);
    for (int64_t i = 0; i < input.exact.size(); ++i) {
      const double term = input.exact.data[i];
      double& total = node.exact.data[targets[i]];
      double& bound = node.bound.data[targets[i]];
      if (kind <= kMean) {
        total += share * term;
        bound += share * (input.bound.data[i] + kStepError * abs(term));
      } else {
        total = kind == kMax ? std::max(total, term) : std::min(total, term);
        bound = std::max(bound, input.bound.data[i]);
      }
    }
    reduces_ |= accept(std::move(node),
                       concat(std::array{"sum", "mean", "max", "min"}[kind], " of %", source,
                              " over ", testing::PrintToString(options.axes), " to ", result));
  }

  bool accept(Node node, const std::string& text) {
    const double scale = peak(node.exact);
    const int64_t doubtful = std::ranges::count_if(
        node.bound.data, [&](double bound) { return bound > tolerance(DType::kF32) * scale; });
    // The range keeps f16 results clear of overflow and of subnormals.
    if (scale < 0.05 || scale + peak(node.bound) > 6e4 || doubtful > node.exact.size() / 100) {
      return false;
    }
    draw_.note("%", nodes_.size(), " is ", text);
    nodes_.push_back(std::move(node));
    return true;
  }

  Draw& draw_;
  int64_t most_elements_ = 0;
  bool reduces_ = false;
  std::vector<Node> nodes_;
  std::vector<FusedArgument> arguments_;
  std::deque<TestTensor> tensors_;
  std::vector<const TestTensor*> replaceable_;
};

// On the GPU each graph costs a compile, hence the small share.
const bool kDrawn = add_property({"fused", 8, [](Draw& draw) { return Graph(draw).check(); }});

}  // namespace
}  // namespace trine::test
