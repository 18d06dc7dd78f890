#include "trine/expr.h"

#include <algorithm>

#include "c_api/call.h"
#include "expr/node.h"

using namespace trine;
using namespace trine::c_api;

struct trine_expr {
  Expr value;
};

struct trine_fused {
  Fused value;
};

namespace {

Expr make_expr(const Call& call, const trine_expr_args& in) {
  const trine_op op = call.choice("op", "trine_op", in.op, TRINE_OP_CONSTANT, TRINE_OP_CLAMP);
  const bool reduces = (op >= TRINE_OP_SUM && op <= TRINE_OP_MIN) || op == TRINE_OP_ARGMAX;
  const bool takes_b = (op >= TRINE_OP_ADD && op <= TRINE_OP_WHERE) || op >= TRINE_OP_AND;
  const auto unused = [&](const char* name, bool is_set, bool is_used) {
    if (is_set && !is_used) call.fail(name, " must be zero, as op ", op, " does not use it");
  };
  unused("a", in.a != nullptr, op >= TRINE_OP_ASTYPE);
  unused("b", in.b != nullptr, takes_b);
  unused("c", in.c != nullptr, op == TRINE_OP_WHERE || op == TRINE_OP_CLAMP);
  unused("dtype", in.dtype != 0, op == TRINE_OP_ASTYPE);
  unused("constant", in.constant != 0, op == TRINE_OP_CONSTANT);
  unused("argument", in.argument != 0, op == TRINE_OP_ARGUMENT);
  unused("axes", in.axes != nullptr, reduces);
  unused("axis_count", in.axis_count != 0, reduces);
  unused("keepdims", in.keepdims != 0, reduces);

  if (op == TRINE_OP_CONSTANT) return in.constant;
  if (op == TRINE_OP_ARGUMENT) return Expr::argument(in.argument);
  const Expr& a = call.required("a", in.a).value;
  const Expr& b = takes_b ? call.required("b", in.b).value : a;
  const std::span axes = call.array("axes", in.axes, in.axis_count);
  const ReduceOptions over{{axes.begin(), axes.end()}, in.keepdims != 0};
  switch (op) {
    case TRINE_OP_ASTYPE: return a.astype(call.dtype("dtype", in.dtype));
    case TRINE_OP_SUM: return a.sum(over);
    case TRINE_OP_MEAN: return a.mean(over);
    case TRINE_OP_MAX: return a.max(over);
    case TRINE_OP_MIN: return a.min(over);
    case TRINE_OP_NEG: return -a;
    case TRINE_OP_ABS: return abs(a);
    case TRINE_OP_EXP: return exp(a);
    case TRINE_OP_LOG: return log(a);
    case TRINE_OP_SQRT: return sqrt(a);
    case TRINE_OP_RSQRT: return rsqrt(a);
    case TRINE_OP_TANH: return tanh(a);
    case TRINE_OP_SIGMOID: return sigmoid(a);
    case TRINE_OP_ERF: return erf(a);
    case TRINE_OP_ADD: return a + b;
    case TRINE_OP_SUB: return a - b;
    case TRINE_OP_MUL: return a * b;
    case TRINE_OP_DIV: return a / b;
    case TRINE_OP_POW: return pow(a, b);
    case TRINE_OP_MAXIMUM: return maximum(a, b);
    case TRINE_OP_MINIMUM: return minimum(a, b);
    case TRINE_OP_LESS: return a < b;
    case TRINE_OP_LESS_EQUAL: return a <= b;
    case TRINE_OP_GREATER: return a > b;
    case TRINE_OP_GREATER_EQUAL: return a >= b;
    case TRINE_OP_EQUAL: return a == b;
    case TRINE_OP_NOT_EQUAL: return a != b;
    case TRINE_OP_WHERE: return where(a, b, call.required("c", in.c).value);
    case TRINE_OP_ARGMAX: return a.argmax(over);
    case TRINE_OP_SIGN: return sign(a);
    case TRINE_OP_ROUND: return round(a);
    case TRINE_OP_FLOOR: return floor(a);
    case TRINE_OP_CEIL: return ceil(a);
    case TRINE_OP_EXPM1: return expm1(a);
    case TRINE_OP_LOG1P: return log1p(a);
    case TRINE_OP_SIN: return sin(a);
    case TRINE_OP_COS: return cos(a);
    case TRINE_OP_NOT: return ~a;
    case TRINE_OP_STOP_GRADIENT: return stop_gradient(a);
    case TRINE_OP_AND: return a & b;
    case TRINE_OP_OR: return a | b;
    case TRINE_OP_CLAMP: return clamp(a, b, call.required("c", in.c).value);
    default: call.fail("op ", op, " takes no operands");  // trine_op is an integer, as in C.
  }
}

const Fused& fused_of(const Call& call, const trine_fused_run_args& in) {
  return call.required("fused", in.fused).value;
}

std::vector<FusedArgument> arguments_of(const Call& call, const trine_fused_run_args& in) {
  std::vector<FusedArgument> arguments;
  for (const trine_tensor* tensor : call.array("arguments", in.arguments, in.argument_count)) {
    const Name name("arguments", arguments.size());
    if (tensor != nullptr) {
      arguments.emplace_back(call.tensor(name, tensor));
    } else if (in.numbers != nullptr) {
      arguments.emplace_back(in.numbers[arguments.size()]);
    } else {
      call.fail(name, " must not be null unless numbers is given");
    }
  }
  return arguments;
}

}  // namespace

trine_status trine_expr_create(const trine_expr_args* args, trine_expr** expr) {
  return guarded(__func__, [&](const Call& call) {
    trine_expr*& made = call.new_handle("expr", expr);
    made = new trine_expr{make_expr(call, call.read(args))};
  });
}

void trine_expr_destroy(trine_expr* expr) { delete expr; }

trine_status trine_fused_create(const trine_fused_args* args, trine_fused** fused) {
  return guarded(__func__, [&](const Call& call) {
    trine_fused*& made = call.new_handle("fused", fused);
    const auto in = call.read(args);
    if (in.argument_count > kMaxArguments) {
      call.fail("argument_count must be at most ", kMaxArguments, ", got ", in.argument_count);
    }
    std::vector<Expr> results;
    for (const trine_expr* result : call.array("results", in.results, in.result_count)) {
      results.push_back(call.required({"results", results.size()}, result).value);
    }
    const char* name = in.name != nullptr ? in.name : "fused";
    made = new trine_fused{Fused(name, static_cast<int>(in.argument_count), results)};
  });
}

void trine_fused_destroy(trine_fused* fused) { delete fused; }

trine_status trine_fused_run(const trine_context* context, const trine_fused_run_args* args) {
  return run_op(__func__, context, args, [](const Call& call, const Context& on, const auto& in) {
    fused_of(call, in)(on, arguments_of(call, in),
                       call.tensors("outputs", in.outputs, in.output_count), call.scratch(in));
  });
}

trine_status trine_fused_run_scratch(const trine_context* context, const trine_fused_run_args* args,
                                     size_t* bytes) {
  return run_query(__func__, context, args, bytes, [](const Call& call, auto& on, const auto& in) {
    return fused_of(call, in).scratch(on, arguments_of(call, in));
  });
}

trine_status trine_fused_get_result(const trine_fused_run_args* args, size_t index,
                                    trine_fused_result* result) {
  return guarded(__func__, [&](const Call& call) {
    const auto in = call.read(args);
    const std::vector<Tensor> forms = fused_of(call, in).results(arguments_of(call, in));
    if (index >= forms.size()) {
      call.fail("index must be below the ", forms.size(), " results, got ", index);
    }
    trine_fused_result known{};
    known.dtype = to_c(forms[index].dtype());
    known.rank = forms[index].rank();
    std::ranges::copy(forms[index].shape(), known.shape);
    call.write("result", result, known);
  });
}

trine_status trine_fused_explain(const trine_context* context, const trine_fused_run_args* args,
                                 char* text, size_t capacity, size_t* length) {
  return run_op(__func__, context, args, [&](const Call& call, const Context& on, const auto& in) {
    const std::span<char> room = call.array("text", text, capacity);
    const std::string whole = fused_of(call, in).explain(on, arguments_of(call, in));
    call.required("length", length) = whole.size();
    if (!room.empty()) room[whole.copy(room.data(), room.size() - 1)] = '\0';
  });
}
