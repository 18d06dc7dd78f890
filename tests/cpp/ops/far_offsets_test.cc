// Offsets and indices that do not fit in 32 bits. The tensors are small, but lie far apart.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "harness/attention_cases.h"
#include "harness/fused.h"
#include "harness/ternary.h"
#include "ops/decoder_ops.h"

namespace trine::test {
namespace {

constexpr int64_t kPast32Bits = int64_t{1} << 32;

class FarOffsets : public TargetTest {
 protected:
  void SetUp() override {
    TargetTest::SetUp();
    if (!IsSkipped() && on_gpu() && free_bytes(context()) < size_t{20} << 30U) {
      GTEST_SKIP() << "needs 20 GB on the GPU";
    }
  }

  // `axis` spans 2^32 elements. On the GPU, whose memory is real, wide types stop at 2^33 bytes.
  Layout far(int axis, int rank, DType dtype) const {
    Layout layout{.order = {axis}, .reach = kPast32Bits};
    if (on_gpu()) layout.reach = std::min(layout.reach, 2 * kPast32Bits / size_of(dtype));
    for (int other = 0; other < rank; ++other) {
      if (other != axis) layout.order.push_back(other);
    }
    return layout;
  }

  Random random_;
};
TRINE_ON_ALL_TARGETS(FarOffsets);

TEST_P(FarOffsets, Attention) {
  const std::tuple<Form, Types, Geometry> cases[] = {
      {Form::kPaged, {DType::kBF16}, {{40, 20, 5}, {20, 1, 2}, 1, 12, 3, 16}},
      {Form::kPaged, {DType::kF16, kFp8}, {{40, 20, 5}, {20, 1, 2}, 1, 12, 3, 16}},
      {Form::kPacked, {DType::kF32}, {{20, 9, 5}, {20, 1, 2}, 1, 12, 3, 16}},
      {Form::kBatched, {DType::kF16}, uniform(3, 35, 35, 12, 3, 16)}};
  for (const auto& [form, types, geometry] : cases) {
    const PagedProblem problem = PagedProblem::random(geometry, types);
    const Attended expected =
        form == Form::kBatched ? reference(problem.batched()) : problem.reference();
    const int rank = expected.out.shape.size();
    for (int axis = 0; axis < 4; ++axis) {
      std::vector<NamedLayouts> placings{{"k and v", {.k = far(axis, 4, types.cache)}}};
      if (axis < rank) placings.push_back({"q and out", {.q = far(axis, rank, types.q)}});
      if (axis < rank - 1) placings.push_back({"lse", {.lse = far(axis, rank - 1, DType::kF32)}});
      for (const auto& [name, layouts] : placings) {
        EXPECT_TRUE(attention_near(call_as(form, context(), problem, types, layouts).run_with_lse(),
                                   expected, target(), types))
            << form << ", " << types << ", axis " << axis << " of " << name;
      }
    }
  }
}

TEST_P(FarOffsets, CacheWrite) {
  const Values rows = random_.normal({20, 3, 16}, DType::kF16);
  Values slots = Values::filled({20}, 0);
  std::iota(slots.data.begin(), slots.data.end(), 0);
  const TestTensor places(context(), DType::kI32, slots);
  for (int axis = 0; axis < 7; ++axis) {
    const TestTensor source(context(), DType::kF16, rows,
                            axis < 4 ? Layout{} : far(axis - 4, 3, DType::kF16));
    const Layout layout = axis < 4 ? far(axis, 4, DType::kF16) : Layout{};
    const TestTensor k(context(), DType::kF16, Dims{5, 4, 3, 16}, layout);
    const TestTensor v(context(), DType::kF16, Dims{5, 4, 3, 16}, layout);
    cache_write(context(), source, source, k, v, places);
    for (const TestTensor& cache : {k, v}) {
      EXPECT_TRUE(identical(cache.read(), {{5, 4, 3, 16}, rows.data})) << axis;
    }
  }
}

TEST_P(FarOffsets, SlotsAndPagesPast32Bits) {
  const Values slots = Values::list({1, 0x1p31 + 1, 0x1p32 + 1});
  const Values levels = constant_rows({3, 1, 1}, {1, 2, 3});
  const Array k = sparse_array(context(), kFp8, {kPast32Bits + 2, 1, 1, 1});
  const Array v = sparse_array(context(), kFp8, k.view.shape());
  const TestTensor rows(context(), DType::kF16, levels);
  cache_write(context(), rows, rows, k.view, v.view,
              TestTensor(context(), DType::kI64, slots, far(0, 1, DType::kI64)));
  for (int i = 0; i < 3; ++i) {
    const Tensor page = v.view.select(0, static_cast<int64_t>(slots.at(i)));
    EXPECT_EQ(values_of(on_host(context(), page).view).data[0], i + 1);
  }

  const TestTensor table(context(), DType::kI64, {{3, 1}, slots.data}, far(0, 2, DType::kI64));
  const TestTensor lengths(context(), DType::kI32, Values::filled({3}, 1));
  const TestTensor out(context(), DType::kF16, levels.shape);
  with_scratch(context(), paged_attention_scratch(context(), rows), [&](Scratch scratch) {
    paged_attention(context(), rows, k.view, v.view, table, lengths, out, scratch);
  });
  EXPECT_TRUE(near(out.read(), levels, tolerance(DType::kF16), 1));
}

// A part that is merged with itself keeps its values.
TEST_P(FarOffsets, Merge) {
  const Values part = random_.normal({3, 3, 3, 8}, DType::kF16);
  const Values logs = random_.normal({3, 3, 3}, DType::kF32);
  Values doubled = logs;
  for (double& value : doubled.data) value += std::log(2.0);
  for (int axis = 0; axis < 7; ++axis) {
    const Layout rows = axis < 4 ? far(axis, 4, DType::kF16) : Layout{};
    const Layout sums = axis < 4 ? Layout{} : far(axis - 4, 3, DType::kF32);
    const TestTensor in(context(), DType::kF16, part, rows);
    const TestTensor in_lse(context(), DType::kF32, logs, sums);
    const TestTensor out(context(), DType::kF16, part.shape, rows);
    const TestTensor lse(context(), DType::kF32, logs.shape, sums);
    merge_attention(context(), std::vector<Tensor>(2, in), std::vector<Tensor>(2, in_lse), out,
                    lse);
    EXPECT_TRUE(identical(out.read(), part)) << axis;
    EXPECT_TRUE(lse_near(lse.read(), doubled)) << axis;
  }
}

TEST_P(FarOffsets, TernaryLinear) {
  for (LinearSetup setup : kOperands) {
    for (const Dims& shape : {Dims{3, 64}, Dims{20, 64}, Dims{3, 4, 64}}) {
      const LinearProblem problem{random_.normal(shape, setup.x_type),
                                  random_.integers({24, 64}, -1, 1)};
      const Values expected = problem.reference(setup.activations);
      for (const int axis : {0, shape.size() - 1}) {
        setup.x = setup.out = far(axis, shape.size(), setup.x_type);
        EXPECT_TRUE(near(problem.run(context(), setup), expected, tolerance(setup.out_type)))
            << setup << ", axis " << axis << " of " << shape;
      }
    }
  }
}

TEST_P(FarOffsets, TernaryWeightSources) {
  const Context host;
  const Values trits = random_.integers({20, 64}, -1, 1);
  for (const int axis : {0, 1}) {
    const TestTensor bytes(host, DType::kI8, trits, far(axis, 2, DType::kI8));
    const TestTensor floats(host, DType::kF16, trits, far(axis, 2, DType::kF16));
    for (const TernaryWeight& weight :
         {TernaryWeight::from_trits(context(), bytes), TernaryWeight::from_dense(context(), floats),
          TernaryWeight::quantize(context(), floats)}) {
      const TestTensor out(host, DType::kI8, Values::filled(trits.shape, 7),
                           far(axis, 2, DType::kI8));
      weight.trits(out);
      EXPECT_TRUE(identical(out.read(), trits)) << axis;
    }
  }
}

TEST_P(FarOffsets, Fused) {
  const Values values = random_.integers({5, 24}, -9, 9);
  Values expected = values;
  for (int64_t row = 0; row < 5; ++row) {
    const double sum = std::accumulate(&values.at(row), &values.at(row) + 24, 0.0);
    for (int64_t i = 0; i < 24; ++i) expected.at(row, i) -= sum;
  }
  const Expr x = Expr::argument(0);
  const Fused less("less", 1, {(x - x.sum({.axes = {1}, .keepdims = true})).astype(DType::kF16)});
  const Fused same("same", 1, {x + 0});
  for (const int axis : {0, 1}) {
    Layout layout = far(axis, 2, DType::kF16);
    layout.reversed = axis == 0 ? 0 : ~0U;
    const TestTensor input(context(), DType::kF16, values, layout);
    EXPECT_TRUE(near(run_fused(context(), less, {input}, layout), expected, 0)) << axis;
    EXPECT_TRUE(near(run_fused(context(), same, {input}, layout), values, 0)) << axis;
  }
}

TEST_P(FarOffsets, DecoderOps) {
  const Values levels = constant_rows({3, 64}, {1, -2, 4});
  const TestTensor x(context(), DType::kF16, levels, far(0, 2, DType::kF16));
  const TestTensor out(context(), DType::kF16, levels.shape, far(0, 2, DType::kF16));
  embedding(context(), x, TestTensor(context(), DType::kI32, Values::list({2, 1, 0})), out);
  EXPECT_TRUE(identical(out.read(), constant_rows({3, 64}, {4, -2, 1})));
  rms_norm(context(), x, TestTensor(context(), DType::kF32, Values::filled({64}, 3)), out, {0});
  accumulate(context(), x, out);
  EXPECT_TRUE(identical(out.read(), constant_rows({3, 64}, {4, -5, 7})));
}

}  // namespace
}  // namespace trine::test
