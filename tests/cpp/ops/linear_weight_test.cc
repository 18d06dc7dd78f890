// LinearWeight against float64, and the stages that it adds to a StepPlan.
#include "ops/linear_weight.h"

#include <algorithm>
#include <cmath>

#include "harness/norm.h"
#include "harness/ternary.h"

namespace trine::test {
namespace {

std::vector<float> floats(const Values& values) { return {values.data.begin(), values.data.end()}; }

HostLinear ternary_layer(const Values& trits, const Values& scale, Activations activations) {
  const auto read_row = [trits](int64_t row, int8_t* out) {
    std::transform(&trits.at(row), &trits.at(row) + trits.shape[1], out,
                   [](double trit) { return static_cast<int8_t>(trit); });
  };
  return {CodeMatrix{trits.shape[0], trits.shape[1], read_row, {scale.shape, floats(scale)}},
          {},
          activations};
}

HostLinear dense_layer(const Values& weight) {
  Array array = upload_floats(Context(), floats(weight));
  array.view = Tensor(array.view.data(), DType::kF32, weight.shape);
  return HostLinear::dense(array);
}

class LinearWeights : public TargetTest {
 protected:
  // Multiplies by way of a plan, and returns the number of its stages.
  size_t multiply(const LinearWeight& weight, const Tensor& x, const Tensor& out,
                  const LinearFusion& fusion = {}) const {
    StepPlan plan;
    with_scratch(context(), weight.scratch_bytes(context(), x.size(0), fusion),
                 [&](Scratch scratch) {
                   weight.multiply({context(), plan}, x, out, scratch, fusion);
                   run(context(), plan);
                 });
    return plan.stages.size();
  }

  // After the gate and the norm, each input is a whole multiple of a 127th of its row's largest. So
  // no int8 rounding can flip, and the comparison is sharp.
  void check_fusion(int64_t tokens, int64_t columns, DType dtype, std::optional<Gate> gate,
                    bool normed) {
    constexpr int64_t kRows = 200;
    Values levels = random_.integers({tokens, columns}, -63, 63);
    Values weight = random_.integers({columns}, 1, normed ? 2 : 1);
    weight.data[0] = 1;
    Values x = Values::filled({tokens, gate ? 2 * columns : columns}, 0);
    LinearProblem problem{levels, random_.integers({kRows, columns}, -1, 1),
                          random_.normal({kRows}, DType::kF32),
                          random_.normal({kRows}, DType::kF32)};
    for (int64_t token = 0; token < tokens; ++token) {
      levels.at(token, 0) = 127;
      for (int64_t i = 0; i < columns; ++i) {
        const double opening = gate == Gate::kRelu2 && i % 3 == 1 ? -2 : 1.5;
        const double activation = !gate                 ? 1
                                  : gate == Gate::kSilu ? opening / (1 + std::exp(-opening))
                                                        : std::pow(std::max(opening, 0.0), 2);
        x.at(token, i) = opening;
        x.at(token, gate ? columns + i : i) =
            std::ldexp(levels.at(token, i), -static_cast<int>(token % 5));
        problem.x.at(token, i) = x.at(token, gate ? columns + i : i) * activation;
      }
      if (normed) normalise(&problem.x.at(token), weight);
    }
    Values expected = problem.reference(Activations::kInt8);
    const Values before = random_.normal(expected.shape, DType::kF32, 10);
    for (int64_t i = 0; i < expected.size(); ++i) expected.data[i] += before.data[i];

    HostLinear layer = ternary_layer(problem.trits, problem.scale, Activations::kInt8);
    layer.bias = floats(*problem.bias);
    const TestTensor out(context(), DType::kF32, before, kPadded);
    const TestTensor norm(context(), DType::kF32, weight);
    const size_t stages = multiply(
        LinearWeight::join({context(), DType::kF32}, {layer}), TestTensor(context(), dtype, x), out,
        {gate, normed ? std::optional(RmsNorm{norm, kEpsilon}) : std::nullopt, true});
    EXPECT_TRUE(near(out.read(), expected, tolerance(DType::kF32), kRows));
    const bool is_fused = !on_gpu() || columns % 16 == 0;
    EXPECT_EQ(stages, is_fused ? 1U : 2U + (gate ? 1 : 0) + (normed ? 1 : 0));
  }

  Random random_;
};
TRINE_ON_ALL_TARGETS(LinearWeights);

TEST_P(LinearWeights, ApplyTheirGateNormAndResidual) {
  const std::array<int64_t, 2> shapes[] = {{1, 2560}, {1, 9216}, {2, 48},   {3, 6912},
                                           {4, 100},  {9, 8640}, {130, 272}};
  int turn = 0;
  for (const auto& [tokens, columns] : shapes) {
    for (const auto gate :
         {std::optional<Gate>(), std::optional(Gate::kSilu), std::optional(Gate::kRelu2)}) {
      SCOPED_TRACE(concat(tokens, " x ", columns, ", case ", turn));
      check_fusion(tokens, columns, kFloatTypes[turn / 2 % 3], gate, turn % 4 != 3);
      ++turn;
    }
  }
}

// Each letter is a layer: d is dense and t is ternary, s has input scales and n has its own norm. A
// capital also has a bias.
TEST_P(LinearWeights, JoinNeighboursOfOneKind) {
  constexpr int64_t kColumns = 136;
  const std::pair<std::string_view, size_t> kinds_and_stages[] = {
      {"ddd", 1}, {"dDd", 2}, {"tTt", 1}, {"sS", 2}, {"nN", 4}, {"dtDd", 4}, {"tsn", 5}};
  const Values scales = random_.normal({kColumns}, DType::kF32);
  for (const auto& [kinds, expected_stages] : kinds_and_stages) {
    for (const int64_t tokens : {1, 7}) {
      const Values x = random_.normal({tokens, kColumns}, DType::kF32);
      std::vector<HostLinear> layers;
      std::vector<std::vector<double>> expected(tokens);
      for (const char letter : kinds) {
        const int kind = std::tolower(letter);
        const int64_t rows = 47 + std::ssize(layers);
        const Values weight = kind == 'd' ? random_.normal({rows, kColumns}, DType::kF32)
                                          : random_.integers({rows, kColumns}, -1, 1);
        const Values bias = random_.normal({rows}, DType::kF32);
        HostLinear& layer = layers.emplace_back(
            kind == 'd' ? dense_layer(weight)
                        : ternary_layer(weight, Values::filled({}, 1), Activations::kFloat));
        if (kind != letter) layer.bias = floats(bias);
        if (kind == 's') layer.input_scales = floats(scales);
        if (kind == 'n') layer.norm = {floats(scales), kEpsilon};

        Values input = x;
        for (int64_t token = 0; token < tokens; ++token) {
          if (kind == 'n') normalise(&input.at(token), scales);
          for (int64_t i = 0; kind == 's' && i < kColumns; ++i) input.at(token, i) *= scales.at(i);
        }
        const Values product = matmul(input, weight);
        for (int64_t i = 0; i < product.size(); ++i) {
          expected[i / rows].push_back(product.data[i] + (kind != letter ? bias.at(i % rows) : 0));
        }
      }

      const LinearWeight joined = LinearWeight::join({context(), DType::kF32}, layers);
      Values all{{tokens, joined.rows()}};
      for (const std::vector<double>& row : expected)
        all.data.insert(all.data.end(), row.begin(), row.end());
      const TestTensor out(context(), DType::kF32, all.shape);
      EXPECT_EQ(multiply(joined, TestTensor(context(), DType::kF32, x), out), expected_stages)
          << kinds;
      EXPECT_TRUE(near(out.read(), all, tolerance(DType::kF32))) << kinds << ", " << tokens;
    }
  }
}

}  // namespace
}  // namespace trine::test
