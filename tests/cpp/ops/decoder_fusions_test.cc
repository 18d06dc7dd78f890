// The private ops that do several steps of a layer at once.
#include <algorithm>
#include <cmath>

#include "harness/ternary.h"
#include "ops/decoder_ops.h"

namespace trine::test {
namespace {

constexpr float kEpsilon = 1e-3F;

void normalise(double* row, const Values& weight) {
  double squares = 0;
  for (int64_t i = 0; i < weight.size(); ++i) squares += row[i] * row[i];
  const double factor = 1 / std::sqrt(squares / static_cast<double>(weight.size()) + kEpsilon);
  for (int64_t i = 0; i < weight.size(); ++i) row[i] *= factor * weight.data[i];
}

void rotate(double* head, const double* angles, int64_t half) {
  for (int64_t i = 0; i < half; ++i) {
    const double low = head[i];
    head[i] = low * angles[i] - head[half + i] * angles[half + i];
    head[half + i] = head[half + i] * angles[i] + low * angles[half + i];
  }
}

class Fusions : public TargetTest {
 protected:
  void check_rope(DType dtype, int64_t dim, bool normed, const Layout& layout) {
    constexpr int64_t kHeads = 6;
    constexpr int64_t kKvHeads = 3;
    const Values slots = Values::list({5, -1, 0, 7});
    const Values qkv = random_.normal({4, kHeads + 2 * kKvHeads, dim}, dtype);
    const Values angles = random_.normal({4, dim}, DType::kF32);
    const Values norms[] = {random_.normal({dim}, DType::kF32), random_.normal({dim}, DType::kF32)};
    Values q = Values::filled({4, kHeads, dim}, 0);
    Values caches[] = {Values::filled({2, 4, kKvHeads, dim}, kNan),
                       Values::filled({2, 4, kKvHeads, dim}, kNan)};
    for (int64_t token = 0; token < 4; ++token) {
      const auto slot = static_cast<int64_t>(slots.data[token]);
      for (int64_t head = 0; head < (slot < 0 ? kHeads : kHeads + 2 * kKvHeads); ++head) {
        const int64_t kv = head - kHeads;
        double* to = kv < 0 ? &q.at(token, head)
                            : &caches[kv / kKvHeads].at(slot / 4, slot % 4, kv % kKvHeads);
        std::copy_n(&qkv.at(token, head), dim, to);
        if (kv >= kKvHeads) continue;
        if (normed) normalise(to, norms[kv < 0 ? 0 : 1]);
        rotate(to, &angles.at(token), dim / 2);
      }
    }

    const TestTensor turned(context(), dtype, qkv, layout);
    const TestTensor k_cache(context(), dtype, caches[0].shape, layout);
    const TestTensor v_cache(context(), dtype, caches[0].shape, {.order = {0, 2, 1, 3}});
    const TestTensor q_norm(context(), DType::kF32, norms[0]);
    const TestTensor k_norm(context(), DType::kF32, norms[1]);
    const auto norm = [&](const Tensor& weight) {
      return normed ? std::optional(RmsNorm{weight, kEpsilon}) : std::nullopt;
    };
    rope_and_cache(context(), TestTensor(context(), DType::kF32, angles, layout), turned, k_cache,
                   v_cache, TestTensor(context(), DType::kI32, slots), norm(q_norm), norm(k_norm));
    const Values after = turned.read();
    Values q_after = q;
    for (int64_t token = 0; token < 4; ++token)
      std::copy_n(&after.at(token), kHeads * dim, &q_after.at(token));
    // The CPU rounds between the norm and the rotation.
    const double bound = tolerance(dtype) + (normed ? 2 * roundoff(dtype) : 0);
    EXPECT_TRUE(near(q_after, q, bound));
    EXPECT_TRUE(near(k_cache.read(), caches[0], bound));
    EXPECT_TRUE(identical(v_cache.read(), caches[1]));
  }

  // Rows whose steps before quantising give whole multiples of a 127th of their largest, so that
  // no rounding can flip, and the comparison is sharp.
  void check_linear(int64_t tokens, int64_t columns, DType dtype, std::optional<Gate> gate,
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

    const TernaryWeight packed = make_weight(context(), problem.trits, problem.scale);
    const TestTensor input(context(), dtype, x);
    const TestTensor out(context(), DType::kF32, before, kPadded);
    const TestTensor norm(context(), DType::kF32, weight);
    const TestTensor bias(context(), DType::kF32, problem.bias.value_or(Values()));
    const TernaryLinearOptions options{bias.view(), Activations::kInt8};
    const LinearFusion fusion{gate, normed ? std::optional(RmsNorm{norm, kEpsilon}) : std::nullopt,
                              true};
    bool fused = false;
    with_scratch(
        context(),
        ternary_linear_scratch(context(), input.view().slice(1, 0, columns), packed, options),
        [&](Scratch scratch) {
          fused = try_fused_linear(context(), input, packed, out, scratch, options, fusion);
        });
    EXPECT_EQ(fused, target().device.is_cuda() && columns % 16 == 0);
    EXPECT_TRUE(fused ? near(out.read(), expected, tolerance(DType::kF32), kRows)
                      : identical(out.read(), before));
  }

  Random random_;
};

TEST_P(Fusions, RopeNormalisesRotatesAndFillsTheCache) {
  for (const DType dtype : kFloatTypes) {
    for (const int64_t dim : {2, 46, 64, 128, 256}) {
      for (const Layout& layout : {Layout{}, kScattered, kReversed}) {
        SCOPED_TRACE(concat(dtype, ", dim ", dim));
        check_rope(dtype, dim, false, layout);
        check_rope(dtype, dim, true, layout);
      }
    }
  }
}

TEST_P(Fusions, ALinearLayerTakesItsGateNormAndResidualOrDoesNothing) {
  const std::array<int64_t, 2> shapes[] = {{1, 2560}, {1, 9216}, {2, 48},   {3, 6912},
                                           {4, 100},  {9, 8640}, {130, 272}};
  int turn = 0;
  for (const auto& [tokens, columns] : shapes) {
    for (const auto gate :
         {std::optional<Gate>(), std::optional(Gate::kSilu), std::optional(Gate::kRelu2)}) {
      SCOPED_TRACE(concat(tokens, " x ", columns, ", case ", turn));
      check_linear(tokens, columns, kFloatTypes[turn / 2 % 3], gate, turn % 4 != 3);
      ++turn;
    }
  }
}

TRINE_ON_ALL_TARGETS(Fusions);

}  // namespace
}  // namespace trine::test
