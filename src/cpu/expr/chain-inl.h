// A chain is a run of elementwise instructions that the interpreter executes together, a few
// vectors at a time. Those vectors stay in machine registers from one instruction to the next, as
// in an accumulator machine. So a value that only the next instruction needs is never stored, and
// the core overlaps the cheap instructions' memory traffic with the costly ones' arithmetic.
#if defined(TRINE_CPU_CHAIN_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TRINE_CPU_CHAIN_INL_H
#undef TRINE_CPU_CHAIN_INL_H
#else
#define TRINE_CPU_CHAIN_INL_H
#endif

#include <array>
#include <cmath>
#include <span>
#include <utility>

#include "core/fused_kernel.h"
#include "cpu/expr/functions-inl.h"

HWY_BEFORE_NAMESPACE();
namespace trine::cpu::HWY_NAMESPACE {

inline constexpr int64_t kLineFloats = 16;

template <class T>
HWY_INLINE Vector round_to(Vector x) {
  T rounded[kLanes];
  store(x, rounded);
  return load(rounded);
}

// The sum, max and min reductions, on doubles and on vectors. All of them propagate NaN.
struct Adding {
  static constexpr float kNeutral = 0;
  static double combine(double a, double b) { return a + b; }
  static Vector combine(Vector a, Vector b) { return hn::Add(a, b); }
  static float of_lanes(Vector v) { return sum_of(v); }
};

struct Largest {
  static constexpr float kNeutral = -kInfinity;
  static double combine(double a, double b) { return a > b || std::isnan(a) ? a : b; }
  static Vector combine(Vector a, Vector b) { return maximum(a, b); }
  static float of_lanes(Vector v) { return hn::AllFalse(kF32, hn::IsNaN(v)) ? max_of(v) : kNan; }
};

struct Smallest {
  static constexpr float kNeutral = kInfinity;
  static double combine(double a, double b) { return a < b || std::isnan(a) ? a : b; }
  static Vector combine(Vector a, Vector b) { return minimum(a, b); }
  static float of_lanes(Vector v) { return -Largest::of_lanes(hn::Neg(v)); }
};

class Chain {
 public:
  bool is_full() const { return length_ == kMostLinks; }
  bool ends_in(const float* value) const { return length_ > 0 && links_[length_ - 1].to == value; }

  // `is_only_use` says that nothing else reads the first input.
  HWY_INLINE void add(const Instruction& instruction, std::array<const float*, 3> inputs, float* to,
                      bool is_only_use) {
    if (ends_in(inputs[0])) {
      inputs[0] = nullptr;
      if (is_only_use) links_[length_ - 1].to = nullptr;
    }
    links_[length_++] = {instruction.op, instruction.dtype, inputs, to};
  }

  // Makes the next run prefetch as many lanes from here as it computes.
  void prefetch(const float* lanes) {
    if (upcoming_count_ < upcoming_.size()) upcoming_[upcoming_count_++] = lanes;
  }

  // Runs the instructions and forgets them. They work on whole vectors, so the lanes just past
  // `count` receive garbage.
  HWY_INLINE void run(int64_t count) {
    if (length_ > 0) {
      const int64_t bulk = count / (kBulk * kLanes) * (kBulk * kLanes);
      if (bulk > 0) run_lanes(0, bulk, std::make_index_sequence<kBulk>());
      if (bulk < count) run_lanes(bulk, count, std::make_index_sequence<1>());
    } else {
      prefetch_lanes(0, count);
    }
    length_ = upcoming_count_ = 0;
  }

  // Runs the instructions, and starts a reduction of the last one's value: each group of vectors is
  // combined into one, and those go to `folded`. Returns how many lanes they have.
  HWY_INLINE int64_t run_and_fold(const Instruction& reduction, const float* value,
                                  bool is_only_use, int64_t count, float* folded) {
    add(reduction, {value, value, value}, nullptr, is_only_use);
    folded_ = folded;
    run(count);
    return folded_ - folded;
  }

 private:
  static constexpr size_t kMostLinks = 16;  // The processor can predict the dispatch of so many.
  // Enough vectors to amortise the dispatch.
  static constexpr int kBulk = 8;

  struct Link {
    Op op;
    DType dtype;
    std::array<const float*, 3> inputs;  // The first is null if it is the previous link's value.
    float* to;                           // Null if the value is not stored.
  };

  HWY_INLINE void prefetch_lanes(int64_t first, int64_t count) const {
    for (const float* lanes : std::span(upcoming_.data(), upcoming_count_)) {
      for (int64_t i = 0; i < count; i += kLineFloats) __builtin_prefetch(lanes + first + i);
    }
  }

  // The vectors are indexed by a pack, because with a loop the compiler keeps them in memory.
  template <size_t... kIndex>
  HWY_NOINLINE void run_lanes(int64_t begin, int64_t end,
                              std::index_sequence<kIndex...> /*vectors*/) {
    constexpr int64_t kCount = sizeof...(kIndex);
    const std::span links(links_.data(), length_);
    for (int64_t at = begin; at < end; at += kCount * kLanes) {
      prefetch_lanes(at, kCount * kLanes);
      Vector values[] = {(void(kIndex), splat(0))...};
      for (const Link& link : links) {
        if (link.inputs[0] != nullptr) {
          const float* const from = link.inputs[0] + at;
          ((values[kIndex] = load(from + kIndex * kLanes)), ...);
        }
        compute<kIndex...>(link, at, values);
        if (link.to != nullptr) {
          float* const to = link.to + at;
          (store(values[kIndex], to + kIndex * kLanes), ...);
        }
      }
    }
  }

  template <size_t... kIndex, class Function, class... Others>
  static HWY_INLINE void map(Vector* values, Function function, const Others*... others) {
    const auto one = [&](size_t i) HWY_ATTR __attribute__((always_inline)) {
      values[i] = function(values[i], load(others + i * kLanes)...);
    };
    (one(kIndex), ...);
  }

  template <class Kind, size_t kCount>
  static HWY_INLINE Vector tree(const Vector* values) {
    if constexpr (kCount == 1) {
      return values[0];
    } else {
      return Kind::combine(tree<Kind, kCount / 2>(values),
                           tree<Kind, kCount / 2>(values + kCount / 2));
    }
  }

  template <class Kind, size_t kCount>
  HWY_INLINE void fold(const Vector* values) {
    store(tree<Kind, kCount>(values), std::exchange(folded_, folded_ + kLanes));
  }

  // These functions are too long to repeat for each vector, and some of them make calls, across
  // which no vector stays in a register.
  static HWY_NOINLINE void compute_long(const Link& link, int64_t at, int64_t count, float* lanes) {
    const auto each = [&](auto function) HWY_ATTR {
      for (int64_t i = 0; i < count; i += kLanes) store(function(load(lanes + i), i), lanes + i);
    };
    const auto unary = [&](auto function) HWY_ATTR {
      each([&](Vector x, int64_t) HWY_ATTR { return function(x); });
    };
    if (link.op == Op::kExpm1) unary([](Vector x) HWY_ATTR { return expm1(x); });
    if (link.op == Op::kLog1p) unary([](Vector x) HWY_ATTR { return log1p(x); });
    if (link.op == Op::kSin) unary([](Vector x) HWY_ATTR { return sine<0>(x); });
    if (link.op == Op::kCos) unary([](Vector x) HWY_ATTR { return sine<1>(x); });
    if (link.op == Op::kPow)
      each([&](Vector x, int64_t i) HWY_ATTR { return pow(x, load(link.inputs[1] + at + i)); });
  }

  template <size_t... kIndex>
  HWY_INLINE void compute(const Link& link, int64_t at, Vector* values) {
    using V = Vector;
    const float* const b = link.inputs[1];
    const float* const c = link.inputs[2];
#define TRINE_MAP(parameters, result, ...)      \
  map<kIndex...>(values, [] parameters HWY_ATTR \
                 __attribute__((always_inline)) { return result; } __VA_OPT__(, ) __VA_ARGS__)
    switch (link.op) {
      case Op::kCast:
        if (link.dtype == DType::kF16) return TRINE_MAP((V x), round_to<F16>(x));
        return TRINE_MAP((V x), round_to<BF16>(x));
      case Op::kNeg: return TRINE_MAP((V x), hn::Neg(x));
      case Op::kAbs: return TRINE_MAP((V x), hn::Abs(x));
      case Op::kSign: return TRINE_MAP((V x), sign(x));
      case Op::kRound: return TRINE_MAP((V x), hn::CopySign(hn::Round(x), x));
      case Op::kFloor: return TRINE_MAP((V x), hn::CopySign(hn::Floor(x), x));
      case Op::kCeil: return TRINE_MAP((V x), hn::CopySign(hn::Ceil(x), x));
      case Op::kNot: return TRINE_MAP((V x), flag(is_zero(x)));
      case Op::kExp: return TRINE_MAP((V x), exp(x));
      case Op::kLog: return TRINE_MAP((V x), log(x));
      case Op::kSqrt: return TRINE_MAP((V x), sqrt(x));
      case Op::kRsqrt: return TRINE_MAP((V x), rsqrt(x));
      case Op::kTanh: return TRINE_MAP((V x), quick_tanh(x));
      case Op::kSigmoid: return TRINE_MAP((V x), sigmoid(x));
      case Op::kErf: return TRINE_MAP((V x), erf(x));
      case Op::kAdd: return TRINE_MAP((V x, V y), hn::Add(x, y), b + at);
      case Op::kSub: return TRINE_MAP((V x, V y), hn::Sub(x, y), b + at);
      case Op::kMul: return TRINE_MAP((V x, V y), hn::Mul(x, y), b + at);
      case Op::kDiv: return TRINE_MAP((V x, V y), hn::Div(x, y), b + at);
      case Op::kMaximum: return TRINE_MAP((V x, V y), maximum(x, y), b + at);
      case Op::kMinimum: return TRINE_MAP((V x, V y), minimum(x, y), b + at);
      case Op::kLess: return TRINE_MAP((V x, V y), flag(hn::Lt(x, y)), b + at);
      case Op::kLessEqual: return TRINE_MAP((V x, V y), flag(hn::Le(x, y)), b + at);
      case Op::kEqual: return TRINE_MAP((V x, V y), flag(hn::Eq(x, y)), b + at);
      case Op::kNotEqual: return TRINE_MAP((V x, V y), flag(hn::Not(hn::Eq(x, y))), b + at);
      case Op::kAnd:
        return TRINE_MAP((V x, V y), flag(hn::Not(hn::Or(is_zero(x), is_zero(y)))), b + at);
      case Op::kOr:
        return TRINE_MAP((V x, V y), flag(hn::Not(hn::And(is_zero(x), is_zero(y)))), b + at);
      case Op::kWhere:
        return TRINE_MAP((V x, V y, V z), hn::IfThenElse(is_zero(x), z, y), b + at, c + at);
      case Op::kClamp: return TRINE_MAP((V x, V y, V z), minimum(maximum(x, y), z), b + at, c + at);
      case Op::kExpm1:
      case Op::kLog1p:
      case Op::kSin:
      case Op::kCos:
      case Op::kPow: {
        float lanes[sizeof...(kIndex) * kLanes];
        (store(values[kIndex], lanes + kIndex * kLanes), ...);
        compute_long(link, at, std::ssize(lanes), lanes);
        return TRINE_MAP((V, V y), y, lanes + 0);
      }
      case Op::kSum:
      case Op::kMean: return fold<Adding, sizeof...(kIndex)>(values);
      case Op::kMax: return fold<Largest, sizeof...(kIndex)>(values);
      case Op::kMin: return fold<Smallest, sizeof...(kIndex)>(values);
      case Op::kConstant:
      case Op::kArgument:
      case Op::kLoad:
      case Op::kStopGradient: return;  // These are not computed from operands.
    }
#undef TRINE_MAP
  }

  static HWY_INLINE hn::Mask<hn::ScalableTag<float>> is_zero(Vector x) {
    return hn::Eq(x, splat(0));
  }
  static HWY_INLINE Vector flag(hn::Mask<hn::ScalableTag<float>> mask) {
    return hn::IfThenElseZero(mask, splat(1));
  }

  std::array<Link, kMostLinks + 1> links_;  // The extra one is for a reduction.
  size_t length_ = 0;
  std::array<const float*, 8> upcoming_;
  size_t upcoming_count_ = 0;
  float* folded_ = nullptr;
};

}  // namespace trine::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
