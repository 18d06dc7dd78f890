#include "expr/text.h"

#include <algorithm>
#include <sstream>
#include <utility>

#include "core/fail.h"

namespace trine {
namespace {

// The spelling of a node that op_named does not cover: a leaf, a cast or a shape-dependent op.
struct Word {
  const char* text;
  Op op;
  Shaping shaping = Shaping::kNone;
  DType dtype = DType::kF32;
};

constexpr Word kWords[] = {
    {"argument", Op::kArgument},
    {"constant", Op::kConstant},
    {"f32", Op::kCast},
    {"f16", Op::kCast, Shaping::kNone, DType::kF16},
    {"bf16", Op::kCast, Shaping::kNone, DType::kBF16},
    {"i32", Op::kCast, Shaping::kNone, DType::kI32},
    {"sum_to", Op::kSum, Shaping::kSumTo},
    {"broadcast_to", Op::kCast, Shaping::kBroadcast},
    {"unsqueeze", Op::kCast, Shaping::kUnsqueeze},
    {"count", Op::kConstant, Shaping::kCount},
    {"index", Op::kConstant, Shaping::kIndex},
};

const char* word_for(const Operation& operation) {
  const Word* word = std::ranges::find_if(kWords, [&](const Word& one) {
    return one.op == operation.op && one.shaping == operation.shaping &&
           one.dtype == operation.dtype;
  });
  return word != std::end(kWords) ? word->text : name_of(operation.op);
}

Operation operation_for(const std::string& text) {
  const Word* word = std::ranges::find(kWords, text, &Word::text);
  if (word == std::end(kWords)) return {op_named(text)};
  return {.op = word->op, .dtype = word->dtype, .shaping = word->shaping};
}

bool has_bits(const Operation& operation) {
  return operation.op == Op::kConstant && operation.shaping == Shaping::kNone;
}

bool has_keepdims(const Operation& operation) {
  return is_reduction(operation.op) && operation.shaping == Shaping::kNone;
}

// The text between two semicolons.
class Clause {
 public:
  explicit Clause(std::istream& text) {
    std::getline(text, text_, ';');
    stream_.str(text_);
    stream_.imbue(std::locale::classic());
    word_ = next<std::string>();
  }

  const std::string& word() const { return word_; }
  bool has_more() { return !(stream_ >> std::ws).eof(); }

  template <class T>
  T next() {
    T value{};
    if (!(stream_ >> value)) refuse();
    return value;
  }

  const Expr& next_of(const std::vector<Expr>& nodes) {
    const auto index = next<size_t>();
    if (index >= nodes.size()) refuse();
    return nodes[index];
  }

  [[noreturn]] void refuse() const { fail("a fused formula is damaged at \"", text_, '"'); }

 private:
  std::string text_;
  std::istringstream stream_;
  std::string word_;
};

Expr read_node(Clause& clause, const std::vector<Expr>& nodes) {
  Operation operation = operation_for(clause.word());
  std::vector<Expr> inputs;
  while (std::ssize(inputs) < operation.input_count()) inputs.push_back(clause.next_of(nodes));
  if (operation.op == Op::kArgument) operation.argument = clause.next<int>();
  if (has_bits(operation)) operation.constant_bits = clause.next<uint32_t>();
  if (has_keepdims(operation)) operation.keepdims = clause.next<bool>();
  while (clause.has_more()) operation.axes.push_back(clause.next<int>());
  return detail::ExprNode::make(std::move(operation), inputs);
}

}  // namespace

std::string to_text(const Graph& graph) {
  std::string text;
  const auto add = [&](int64_t number) { text.append(" ").append(std::to_string(number)); };
  text += "takes";
  add(graph.arguments);
  for (const auto& [operation, inputs] : graph.nodes) {
    text.append("; ").append(word_for(operation));
    for (int i = 0; i < operation.input_count(); ++i) add(inputs[i]);
    if (operation.op == Op::kArgument) add(operation.argument);
    if (has_bits(operation)) add(operation.constant_bits);
    if (has_keepdims(operation)) add(int{operation.keepdims});
    for (const int axis : operation.axes) add(axis);
  }
  text += "; return";
  for (const int node : graph.results) add(node);
  return text + "; " + graph.name;
}

Graph from_text(const std::string& text) {
  std::istringstream stream(text);
  Clause head(stream);
  if (head.word() != "takes") head.refuse();
  const int arguments = head.next<int>();
  std::vector<Expr> nodes;
  std::vector<Expr> results;
  while (results.empty()) {
    Clause clause(stream);
    if (clause.word() == "return") {
      while (clause.has_more()) results.push_back(clause.next_of(nodes));
    } else {
      nodes.push_back(read_node(clause, nodes));
    }
  }
  std::string name;
  std::getline(stream >> std::ws, name, '\0');
  return {name, arguments, results, kMaxDerivedNodes};
}

Op op_named(std::string_view name) {
  for (auto op = static_cast<int>(Op::kNeg); op <= static_cast<int>(Op::kMin); ++op) {
    if (name == name_of(static_cast<Op>(op))) return static_cast<Op>(op);
  }
  fail("there is no operation called ", name);
}

}  // namespace trine
