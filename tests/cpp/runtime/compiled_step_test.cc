// Two decoder layers as a compiled step, against float64. On the GPU that runs the fused linear
// layers and attention, and on Hopper the persistent kernel.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "harness/norm.h"
#include "harness/targets.h"
#include "harness/ternary.h"
#include "ops/linear_weight.h"

namespace trine::test {
namespace {

constexpr int64_t kPage = 16;
constexpr int64_t kLayers = 2;

struct StepCase {
  const char* name;
  int bits;           // Or kDenseBits.
  int64_t group = 0;  // The columns that share a scale, or 0 for a whole row.
  Activations activations = Activations::kFloat;
  int64_t hidden = 320, inner = 448;
  int64_t heads = 6, kv_heads = 2, dim = 64;
  std::vector<int64_t> lengths{1, 37, 256};  // With the new token.
  std::optional<int64_t> window{};
  DType dtype = DType::kBF16;

  bool is_bitnet() const { return activations == Activations::kInt8; }
  friend std::ostream& operator<<(std::ostream& stream, const StepCase& self) {
    return stream << self.name;
  }
};

constexpr Activations kInt8 = Activations::kInt8;
constexpr Activations kFloat = Activations::kFloat;
const StepCase kSmallCases[] = {
    {"bitnet", 2, 0, kInt8},
    {"bitnet_many", 2, 0, kInt8, 320, 1600, 6, 2, 128, {3, 300, 17, 2, 40, 9}},
    {"bitnet_f16", 2, 0, kInt8, 320, 448, 6, 2, 64, {300, 2}, {}, DType::kF16},
    {"trit_rows", 2, 0, kFloat, 320, 448, 8, 1, 64, {129, 257, 17, 16, 700, 5, 128, 1}},
    {"trit_groups", 2, 128, kFloat, 384, 640, 4, 2, 128, {513, 130}},
    {"int4", 4, 32, kFloat, 320, 448, 2, 2, 128, {600, 40, 301}, 300},
    {"int8", 8, 64, kFloat, 320, 448, 7, 1, 64, {9000}},
    {"dense", kDenseBits},
    {"dense_f16", kDenseBits, 0, kFloat, 320, 448, 6, 2, 128, {300, 2}, {}, DType::kF16},
    {"dense_many", kDenseBits, 0, kFloat, 320, 448, 6, 2, 64, std::vector<int64_t>(19, 260)},
    {"int4_many", 4, 64, kFloat, 320, 448, 6, 2, 64, std::vector<int64_t>(19, 20)},
    {"odd_sizes", kDenseBits, 0, kFloat, 200, 136, 4, 2, 48}};
// Blocks have several panels, and warps more chunks than their pipelines hold.
const StepCase kLargeCases[] = {
    {"bitnet", 2, 0, kInt8, 2560, 3456, 20, 5, 128, {200, 1100, 7, 64}},
    {"trit_groups", 2, 128, kFloat, 2304, 8448, 8, 2, 128, {150, 3}},
    {"dense", kDenseBits, 0, kFloat, 2304, 2432, 16, 4, 64, {150, 3, 40, 40, 300}}};

std::vector<float> floats(const Values& values) { return {values.data.begin(), values.data.end()}; }

Values shifted(Values values, double by) {
  for (double& value : values.data) value += by;
  return values;
}

struct Projection {
  Projection(const StepCase& shape, Random& random, int64_t rows, int64_t columns, bool is_normed)
      : bias(random.normal({rows}, DType::kF32, 0.1)) {
    if (is_normed) norm = shifted(random.normal({columns}, DType::kF32, 0.2), 1);
    const int64_t largest = shape.bits == 2 ? 1 : shape.bits == 4 ? 7 : 127;
    const double unit =
        std::exp2(-std::round(std::log2(std::sqrt(columns) * static_cast<double>(largest))));
    codes = random.integers({rows, columns}, -largest, largest);
    scale = random.integers(shape.group > 0 ? Dims{rows, columns / shape.group} : Dims{rows}, 1, 2);
    for (double& value : scale.data) value *= unit;
  }

  Values apply(Values x, Activations activations) const {
    for (int64_t token = 0; norm && token < x.shape[0]; ++token) normalise(&x.at(token), *norm);
    return LinearProblem{x, codes, scale, bias}.reference(activations);
  }

  LinearWeight place(const Context& context, const StepCase& shape) const {
    HostLinear layer;
    if (shape.bits == kDenseBits) {
      Array array = upload_floats(Context(), floats(dense_of(codes, scale)));
      array.view = Tensor(array.view.data(), DType::kF32, codes.shape);
      layer = HostLinear::dense(array);
    } else {
      const auto read_row = [this](int64_t row, int8_t* out) {
        std::transform(&codes.at(row), &codes.at(row) + codes.shape[1], out,
                       [](double code) { return static_cast<int8_t>(code); });
      };
      layer = {
          CodeMatrix{
              codes.shape[0], codes.shape[1], read_row, {scale.shape, floats(scale)}, shape.bits},
          {},
          shape.activations};
    }
    layer.bias = floats(bias);
    return LinearWeight::join({context, shape.dtype}, {layer});
  }

  Values codes, scale, bias;
  std::optional<Values> norm;
};

// The layers share their weights, but not their caches. BitNet has norms within its layers, and the
// other models have them on q and k.
struct Problem {
  Problem() = default;
  explicit Problem(const StepCase& given) : shape(given), tokens(std::ssize(given.lengths)) {
    Random random;
    projections = {
        {shape, random, (shape.heads + 2 * shape.kv_heads) * shape.dim, shape.hidden, true},
        {shape, random, shape.hidden, shape.heads * shape.dim, shape.is_bitnet()},
        {shape, random, 2 * shape.inner, shape.hidden, true},
        {shape, random, shape.hidden, shape.inner, shape.is_bitnet()}};
    // A squared gate near 0 has so long a tail that int8 would keep little of the other values.
    if (shape.is_bitnet()) projections[2].bias = shifted(projections[2].bias, 2);
    head_norm = random.normal({shape.dim}, DType::kF32);
    start = random.normal({tokens, shape.hidden}, DType::kF32, 0.3);
    angles = random.normal({tokens, shape.dim}, DType::kF32);
    const int64_t width = ceil_div(std::ranges::max(shape.lengths), kPage);
    table = {{tokens, width}, random.permutation(tokens * width)};
    cache = Values::filled({kLayers, 2, tokens * width, shape.kv_heads, kPage, shape.dim}, kNan);
    for (int64_t token = 0; token < tokens; ++token) {
      for (int64_t i = 0; i < kLayers * 2 * shape.kv_heads * (shape.lengths[token] - 1); ++i) {
        std::ranges::copy(random.normal({shape.dim}, shape.dtype).data,
                          row(cache, i % kLayers, i / kLayers % 2, token,
                              i / kLayers / 2 % shape.kv_heads, i / kLayers / 2 / shape.kv_heads));
      }
    }
    solve();
  }

  Gate gate() const { return shape.is_bitnet() ? Gate::kRelu2 : Gate::kSilu; }

  double* row(Values& of, int64_t layer, int64_t is_v, int64_t token, int64_t kv_head,
              int64_t key) const {
    return &of.at(layer, is_v, static_cast<int64_t>(table.at(token, key / kPage)), kv_head,
                  key % kPage);
  }

  void rotate(int64_t token, double* head) const {
    if (!shape.is_bitnet()) normalise(head, head_norm);
    const int64_t half = shape.dim / 2;
    for (int64_t i = 0; i < half; ++i) {
      const double cosine = angles.at(token, i);
      const double sine = angles.at(token, half + i);
      const double low = std::exchange(head[i], head[i] * cosine - head[half + i] * sine);
      head[half + i] = head[half + i] * cosine + low * sine;
    }
  }

  void attend(int64_t layer, int64_t token, double* qkv, double* out) {
    const int64_t length = shape.lengths[token];
    for (int64_t head = 0; head < shape.heads + 2 * shape.kv_heads; ++head) {
      const int64_t kv = head - shape.heads;
      if (kv < shape.kv_heads) rotate(token, qkv + head * shape.dim);
      if (kv < 0) continue;
      std::copy_n(
          qkv + head * shape.dim, shape.dim,
          row(final_cache, layer, kv / shape.kv_heads, token, kv % shape.kv_heads, length - 1));
    }
    for (int64_t head = 0; head < shape.heads; ++head, qkv += shape.dim, out += shape.dim) {
      const int64_t kv_head = head / (shape.heads / shape.kv_heads);
      double sum = 0;
      for (int64_t key = length - std::min(length, shape.window.value_or(length)); key < length;
           ++key) {
        const double score = std::inner_product(
            qkv, qkv + shape.dim, row(final_cache, layer, 0, token, kv_head, key), 0.0);
        const double weight = std::exp(score / std::sqrt(shape.dim));
        const double* value = row(final_cache, layer, 1, token, kv_head, key);
        for (int64_t i = 0; i < shape.dim; ++i) out[i] += weight * value[i];
        sum += weight;
      }
      for (int64_t i = 0; i < shape.dim; ++i) out[i] /= sum;
    }
  }

  void solve() {
    final_cache = cache;
    result = start;
    const auto add = [&](const Values& update) {
      std::ranges::transform(result.data, update.data, result.data.begin(), std::plus());
    };
    for (int64_t layer = 0; layer < kLayers; ++layer) {
      Values qkv = projections[0].apply(result, shape.activations);
      Values attended = Values::filled({tokens, shape.heads * shape.dim}, 0);
      for (int64_t token = 0; token < tokens; ++token)
        attend(layer, token, &qkv.at(token), &attended.at(token));
      add(projections[1].apply(attended, shape.activations));
      const Values both = projections[2].apply(result, shape.activations);
      Values gated = Values::filled({tokens, shape.inner}, 0);
      for (int64_t i = 0; i < gated.size(); ++i) {
        const double opening = both.at(i / shape.inner, i % shape.inner);
        gated.data[i] = both.at(i / shape.inner, shape.inner + i % shape.inner) *
                        (gate() == Gate::kSilu ? opening / (1 + std::exp(-opening))
                                               : std::pow(std::max(opening, 0.0), 2));
      }
      add(projections[3].apply(gated, shape.activations));
    }
  }

  StepCase shape{};
  int64_t tokens = 0;
  std::vector<Projection> projections;
  Values head_norm, start, angles, table, cache;
  Values result, final_cache;
};

// A problem's first so many sequences on a device.
class Step {
 public:
  Step(const Context& context, const Problem& problem, int64_t tokens, SumOrder order)
      : context_(context),
        start_(problem.start.rows(0, tokens)),
        hidden_(context, DType::kF32, start_),
        cache_(context, problem.shape.dtype, problem.cache) {
    const StepCase& shape = problem.shape;
    std::vector<LinearFusion> fusions(problem.projections.size());
    const Tensor attended = keep(shape.dtype, Dims{tokens, shape.heads * shape.dim});
    const Tensor heads(attended.data(), shape.dtype, {tokens, shape.heads, shape.dim},
                       context.device());
    size_t bytes = paged_attention_scratch(context, heads, {.batch_invariant = true});
    fusions[3].gate = problem.gate();
    for (size_t i = 0; i < fusions.size(); ++i) {
      const Projection& projection = problem.projections[i];
      weights_.push_back(projection.place(context, shape));
      if (projection.norm) fusions[i].norm = {keep(DType::kF32, *projection.norm), kEpsilon};
      fusions[i].accumulate = i % 2 == 1;
      bytes = std::max(bytes, weights_[i].scratch_bytes(context, tokens, fusions[i]));
    }
    scratch_ = Array::allocate(context, DType::kU8, {static_cast<int64_t>(bytes)});

    Values lengths{{tokens}};
    Values slots{{tokens}};
    for (int64_t token = 0; token < tokens; ++token) {
      const int64_t position = shape.lengths[token] - 1;
      lengths.data.push_back(static_cast<double>(position + 1));
      slots.data.push_back(problem.table.at(token, position / kPage) * kPage +
                           static_cast<double>(position % kPage));
    }
    std::optional<RmsNorm> head_norm;
    if (!shape.is_bitnet()) head_norm = {keep(DType::kF32, problem.head_norm), kEpsilon};
    const Tensor projected = keep(shape.dtype, Dims{tokens, weights_[0].rows()});
    const Tensor qkv(projected.data(), shape.dtype,
                     {tokens, shape.heads + 2 * shape.kv_heads, shape.dim}, context.device());
    const Tensor both = keep(shape.dtype, Dims{tokens, 2 * shape.inner});
    const Launcher to(context, plan_, order);
    for (int64_t layer = 0; layer < kLayers; ++layer) {
      const Tensor cache = cache_.view().select(0, layer).permute({0, 1, 3, 2, 4});
      weights_[0].multiply(to, hidden_, projected, scratch_.bytes(), fusions[0]);
      rope_and_cache(to, keep(DType::kF32, problem.angles.rows(0, tokens)), qkv, cache.select(0, 0),
                     cache.select(0, 1), keep(DType::kI32, slots), head_norm, head_norm);
      settled_paged_attention(to, qkv.slice(1, 0, shape.heads), cache.select(0, 0),
                              cache.select(0, 1), keep(DType::kI32, problem.table.rows(0, tokens)),
                              keep(DType::kI32, lengths), heads, scratch_.bytes(),
                              {.window = shape.window});
      weights_[1].multiply(to, attended, hidden_, scratch_.bytes(), fusions[1]);
      weights_[2].multiply(to, hidden_, both, scratch_.bytes(), fusions[2]);
      weights_[3].multiply(to, both, hidden_, scratch_.bytes(), fusions[3]);
    }
  }

  const StepPlan& plan() const { return plan_; }
  Values cache() const { return cache_.read(); }

  Values result_of(const std::function<void()>& step) const {
    hidden_.write(start_);
    step();
    return hidden_.read();
  }
  Values compiled_result() const { return result_of(compile(context_, plan_)); }

 private:
  template <class Contents>
  Tensor keep(DType dtype, const Contents& contents) {
    return kept_.emplace_back(context_, dtype, contents);
  }

  const Context& context_;
  Values start_;
  TestTensor hidden_, cache_;
  std::vector<TestTensor> kept_;
  std::vector<LinearWeight> weights_;
  Array scratch_;
  StepPlan plan_;
};

class CompiledSteps : public CaseTest<StepCase> {
 protected:
  const Problem& problem() const {
    return shared<Problem>([](const StepCase& shape) { return Problem(shape); });
  }

  Context context_with(const char* persistent) const {
    const ScopedVariable variable("TRINE_PERSISTENT", persistent);
    return target().make_context();
  }

  // Some ten roundings to 16 bits come in a row, and each may flip an int8 one.
  double bound() const { return test_case().is_bitnet() ? 0.06 : 8 * roundoff(test_case().dtype); }

  void check_against_float64() const {
    // Under a sanitizer, a step can take longer than the kernel usually waits.
    for (const char* persistent : {"patient", "0"}) {
      SCOPED_TRACE(concat("persistent ", persistent));
      const Context own = context_with(persistent);
      const Step step(own, problem(), problem().tokens, SumOrder::kFree);
      const std::function<void()> compiled = compile(own, step.plan());
      const Values first = step.result_of(compiled);
      EXPECT_TRUE(near(first, problem().result, bound(), test_case().hidden));
      EXPECT_TRUE(near(step.cache(), problem().final_cache, bound()));
      for (int replay = 0; replay < 2; ++replay)
        EXPECT_TRUE(identical(step.result_of(compiled), first));
      EXPECT_TRUE(near(step.result_of([&] { run(own, step.plan()); }), problem().result, bound(),
                       test_case().hidden));
      EXPECT_FALSE(has_given_up(own));
      if (!on_gpu()) return;
    }
  }

  void check_fixed_orders() const {
    const Context ordinary = context_with("0");
    for (const SumOrder order : {SumOrder::kDecode, SumOrder::kPrefill}) {
      const Values all = Step(ordinary, problem(), problem().tokens, order).compiled_result();
      EXPECT_TRUE(near(all, problem().result, bound(), test_case().hidden));
      for (const int64_t tokens : {int64_t{1}, std::min<int64_t>(problem().tokens, 8)}) {
        EXPECT_TRUE(identical(Step(context(), problem(), tokens, order).compiled_result(),
                              all.rows(0, tokens)))
            << tokens << (order == SumOrder::kDecode ? " in decode" : " in prefill");
      }
    }
  }
};
TRINE_CASES_ON_TARGETS(CompiledSteps, kSmallCases, fast_targets());

TEST_P(CompiledSteps, MatchFloat64) { check_against_float64(); }
TEST_P(CompiledSteps, KeepTheirBitsInAnyBatchOfAFixedOrder) { check_fixed_orders(); }

using PrefillOrder = TargetTest;
TRINE_ON_TARGETS(PrefillOrder, fast_targets());

TEST_P(PrefillOrder, GivesAQueryTheSameBitsInAnyChunkOfItsPrompt) {
  constexpr int64_t kPages = 45;
  Random random;
  for (const int64_t dim : {64, 128}) {
    const Values queries = random.normal({400, 4, dim}, DType::kBF16);
    const TestTensor cache(context(), DType::kBF16,
                           random.normal({2, kPages, kPage, 2, dim}, DType::kBF16));
    const TestTensor table(context(), DType::kI32, Values{{1, kPages}, random.permutation(kPages)});
    // Queries [first, last) of those that follow 300 cached tokens.
    const auto attend = [&](int64_t first, int64_t last) {
      const TestTensor q(context(), DType::kBF16, queries.rows(first, last));
      const TestTensor out(context(), DType::kBF16, q.view().shape());
      const TestTensor length(context(), DType::kI32,
                              Values::list({static_cast<double>(300 + last)}));
      const TestTensor starts(context(), DType::kI32,
                              Values::list({0, static_cast<double>(last - first)}));
      with_scratch(context(), paged_attention_scratch(context(), q, {.batch_invariant = true}),
                   [&](Scratch scratch) {
                     settled_paged_attention({context(), SumOrder::kPrefill}, q,
                                             cache.view().select(0, 0), cache.view().select(0, 1),
                                             table, length, out, scratch,
                                             {.q_starts = starts, .window = 170});
                   });
      return out.read();
    };
    const Values whole = attend(0, 400);
    for (const auto& [first, last] : {std::pair(0, 37), {125, 126}, {203, 391}, {255, 400}}) {
      EXPECT_TRUE(identical(attend(first, last), whole.rows(first, last)))
          << dim << ", from " << first;
    }
  }
}

using LargeCompiledSteps = CompiledSteps;
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(LargeCompiledSteps);
TRINE_CASES_ON_TARGETS(LargeCompiledSteps, kLargeCases, gpu_targets());

TEST_P(LargeCompiledSteps, MatchFloat64AndKeepTheirBits) {
  check_against_float64();
  check_fixed_orders();
}

}  // namespace
}  // namespace trine::test
