// Products and row lookups with 4- and 8-bit weights, and with trits whose group scales are exact
// in 16 bits, against float64.
#include <algorithm>
#include <cmath>
#include <span>
#include <tuple>

#include "harness/property.h"
#include "harness/ternary.h"
#include "ops/linear_weight.h"

namespace trine::test {
namespace {

constexpr int64_t kWholeRows = 0;
constexpr int64_t kGroups[] = {16, 32, 64, 128, 256, kWholeRows};
constexpr int64_t kTokenCounts[] = {1, 2, 3, 4, 5, 16, 17, 64, 100, 130, 300};
// A batch repeats so many distinct tokens, which keeps the reference quick.
constexpr int64_t kDistinctTokens = 13;

const LinearSetup kSetups[] = {{DType::kF32},
                               {DType::kF16},
                               {DType::kBF16},
                               {DType::kF32, Activations::kInt8},
                               {DType::kF16, Activations::kInt8},
                               {DType::kBF16, Activations::kInt8}};

struct Format {
  int64_t least_code() const { return bits == 2 ? -1 : -(1 << (bits - 1)); }
  int64_t largest_code() const { return (1 << (bits - 1)) - 1; }

  int bits = 4;
  int64_t group = kWholeRows;
  bool offsets = false;
  DType scale_type = DType::kF32;  // The scales and offsets are exact in it.
};

std::ostream& operator<<(std::ostream& stream, const Format& format) {
  return stream << "bits" << format.bits << "_"
                << (format.group == kWholeRows ? "rows" : concat("group", format.group))
                << (format.offsets ? "_offsets_" : "_") << format.scale_type;
}

std::vector<float> floats(const Values& values) { return {values.data.begin(), values.data.end()}; }

struct Layer {
  // Weights have about the size `deviation`. Scales have both signs, and one in 16 is tiny.
  static Layer random(Random& random, const Format& format, int64_t rows, int64_t columns,
                      double deviation = 0.5) {
    const Dims shape{rows, format.group == kWholeRows ? 1 : columns / format.group};
    Values scale =
        random.normal(shape, DType::kF32, deviation / static_cast<double>(format.largest_code()));
    for (int64_t i = 15; i < scale.size(); i += 16) scale.data[i] *= i % 32 == 15 ? 1e-4 : 1e-30;
    // The bf16 scales of one group size are exact in f16 as well, and so are stored in it.
    if (format.scale_type == DType::kBF16 && format.group == 128)
      scale = scale.rounded(DType::kF16);
    Layer layer{format,
                random.integers({rows, columns}, format.least_code(), format.largest_code()),
                scale.rounded(format.scale_type)};
    if (format.offsets) layer.offset = random.normal(shape, format.scale_type, deviation);
    return layer;
  }

  Values dense() const {
    Values values = dense_of(codes, scale);
    const int64_t run = codes.size() / std::max<int64_t>(scale.size(), 1);
    for (int64_t i = 0; offset && i < values.size(); ++i) values.data[i] += offset->data[i / run];
    return values;
  }

  Values reference(const Values& x, Activations activations) const {
    return LinearProblem{.x = x, .trits = dense(), .bias = bias}.reference(activations);
  }

  LinearWeight place(const Context& context, const LinearSetup& setup) const {
    const int64_t columns = codes.shape[1];
    const auto read_row = [&](int64_t row, int8_t* out) {
      const double* from = codes.data.data() + row * columns;
      std::transform(from, from + columns, out,
                     [](double code) { return static_cast<int8_t>(code); });
    };
    const GroupScales scales{scale.shape, floats(scale), floats(offset.value_or(Values()))};
    HostLinear layer{CodeMatrix{codes.shape[0], columns, read_row, scales, format.bits},
                     {},
                     setup.activations,
                     floats(bias.value_or(Values()))};
    return LinearWeight::join({context, setup.x_type}, {layer});
  }

  // The GPU's tensor cores take a weight that has groups or offsets in the 16-bit type of x.
  double weight_error(const Target& target, const LinearSetup& setup) const {
    const bool rounds_weights = target.device.is_cuda() && format.bits > 2 &&
                                setup.activations == Activations::kFloat &&
                                (scale.shape[1] > 1 || offset);
    return rounds_weights ? 2 * roundoff(setup.x_type) : 0;
  }

  Format format;
  Values codes, scale;
  std::optional<Values> offset{};
  std::optional<Values> bias{};
};

Values multiply(const Context& context, const LinearWeight& weight, const Values& x,
                const LinearSetup& setup) {
  const TestTensor input(context, setup.x_type, x, setup.x);
  const TestTensor out(context, setup.out_type, Dims{x.shape[0], weight.rows()}, setup.out);
  with_scratch(context, weight.scratch_bytes(context, x.shape[0]),
               [&](Scratch scratch) { weight.multiply(context, input, out, scratch); });
  return out.read();
}

// Checks a batch of each size, made of the rows of x in turn.
void check_batches(const Target& target, const Context& context, const Layer& layer,
                   const Values& x, const LinearSetup& setup, std::span<const int64_t> counts) {
  const LinearWeight weight = layer.place(context, setup);
  const Values expected = layer.reference(x, setup.activations);
  for (const int64_t tokens : counts) {
    EXPECT_TRUE(near(multiply(context, weight, cycled(x, tokens), setup), cycled(expected, tokens),
                     tolerance(setup.out_type) + layer.weight_error(target, setup)))
        << layer.format << " " << layer.codes.shape << ", " << setup << ", M = " << tokens;
  }
}

std::vector<Format> all_formats() {
  std::vector<Format> formats;
  for (const DType scale_type : kFloatTypes) {
    for (const int64_t group : kGroups) {
      for (const int bits : {4, 8}) {
        for (const bool offsets : {false, true}) {
          formats.push_back({bits, group, offsets, scale_type});
        }
      }
      if (group >= 64 && scale_type != DType::kF32)
        formats.push_back({2, group, false, scale_type});
    }
  }
  return formats;
}

// One for each way in which the kernels differ.
constexpr Format kMainFormats[] = {{4, 16, true, DType::kF32},   {4, 32, true, DType::kF16},
                                   {4, 128, false, DType::kF16}, {4, kWholeRows},
                                   {8, 16, false, DType::kF32},  {8, 32, false, DType::kF16},
                                   {8, 128, true, DType::kBF16}, {8, kWholeRows, true},
                                   {2, 128, false, DType::kF16}, {2, 128, false, DType::kBF16}};

// An odd number of groups, so that the last panel has padding.
int64_t odd_columns(const Format& format) {
  return format.group == kWholeRows ? 333 : format.group * (300 / format.group | 3);
}

using IntLinearCases = CaseTest<Format>;
TRINE_CASES_ON_ALL_TARGETS(IntLinearCases, all_formats());

TEST_P(IntLinearCases, MatchReference) {
  const Format& format = test_case();
  Random random(static_cast<uint32_t>(format.group * 100 + format.bits * 10 + format.offsets * 5 +
                                      static_cast<int>(format.scale_type)));
  const int64_t columns = odd_columns(format);
  Layer layer = Layer::random(random, format, 67, columns);
  if (random.integer(0, 1) == 1) layer.bias = random.normal({67}, DType::kF32, 8);
  for (const LinearSetup& setup : kSetups) {
    // The CPU has few paths, so a draw from the batch sizes is enough there.
    const int64_t drawn[] = {1, kTokenCounts[random.integer(1, std::ssize(kTokenCounts) - 1)]};
    check_batches(target(), context(), layer, random.normal({7, columns}, setup.x_type), setup,
                  on_gpu() ? std::span<const int64_t>(kTokenCounts) : drawn);
  }
}

TEST_P(IntLinearCases, LookUpRows) {
  Random random;
  const int64_t columns = odd_columns(test_case());
  const Layer layer = Layer::random(random, test_case(), 67, columns);
  const Values dense = layer.dense();
  const Values ids = Values::list({66, 0, 15, 16, 41, 41, 63, 64, 8});
  Values expected = Values::filled({ids.size(), columns}, 0);
  for (int64_t i = 0; i < ids.size(); ++i) {
    std::copy_n(&dense.at(static_cast<int64_t>(ids.at(i))), columns, &expected.at(i));
  }
  for (const DType dtype : kFloatTypes) {
    const TestTensor out(context(), dtype, expected.shape,
                         dtype == DType::kF16 ? kScattered : Layout{});
    layer.place(context(), {dtype}).lookup(context(), TestTensor(context(), DType::kI32, ids), out);
    EXPECT_TRUE(near(out.read(), expected, tolerance(dtype))) << dtype;
  }
}

using IntLinear = TargetTest;
TRINE_ON_ALL_TARGETS(IntLinear);

std::vector<Target> gpu_targets() {
  std::vector<Target> targets = all_targets();
  std::erase_if(targets, [](const Target& target) { return !target.device.is_cuda(); });
  return targets;
}

// Only the GPU has tiles that small problems do not reach.
using IntLinearOnGpu = TargetTest;
TRINE_ON_TARGETS(IntLinearOnGpu, gpu_targets());
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(IntLinearOnGpu);

TEST_P(IntLinearOnGpu, ModelSizes) {
  constexpr int64_t kCounts[] = {1, 4, 16, 32, 64, 130, 300, 1024};
  Random random;
  int64_t turn = 0;
  for (const Format& format : kMainFormats) {
    for (const Dims& shape : {Dims{2560, 2560}, Dims{4096, 1536}}) {
      const Layer layer = Layer::random(random, format, shape[0], shape[1]);
      // Each format meets every kind of operand on one of its two shapes.
      for (int i = 0; i < 2; ++i, ++turn) {
        const LinearSetup& setup = kOperands[(turn + turn / 4) % 4];
        check_batches(target(), context(), layer,
                      random.normal({kDistinctTokens, shape[1]}, setup.x_type), setup, kCounts);
      }
    }
  }
}

TEST_P(IntLinear, StridedTensors) {
  constexpr int64_t kCounts[] = {2, 70};
  Random random;
  for (const Format& format : {kMainFormats[1], kMainFormats[7]}) {
    Layer layer = Layer::random(random, format, 19, format.group == kWholeRows ? 101 : 96);
    layer.bias = random.normal({19}, DType::kF32);
    for (LinearSetup setup : kOperands) {
      const Values x = random.normal({kDistinctTokens, layer.codes.shape[1]}, setup.x_type);
      for (const Layout& layout :
           {kMisaligned, kPadded, kScattered, kReversed, Layout{.order = {1, 0}}}) {
        setup.x = setup.out = layout;
        check_batches(target(), context(), layer, x, setup, kCounts);
      }
    }
  }
}

// Every product has the largest magnitude and, along a row, the same sign. Sums in 16 bits would
// saturate, and past 2^16 columns those in 32 bits would overflow.
TEST_P(IntLinear, ExtremeCodesDoNotOverflow) {
  const std::tuple<int64_t, int64_t, std::vector<int64_t>> sizes[] = {
      {512, 32, {1, 2, 5, 50}},
      {512, kWholeRows, {1, 2, 3, 4, 5, 6, 50, 130}},
      {(1 << 17) + (1 << 13), kWholeRows, {2}},
      {1 << 18, 1 << 17, {1}}};
  for (const int bits : {4, 8}) {
    for (const auto& [columns, group, counts] : sizes) {
      const Format format{bits, group};
      const std::vector<double> extremes{static_cast<double>(format.least_code()),
                                         static_cast<double>(format.largest_code())};
      const Layer layer{format, constant_rows({2, columns}, extremes),
                        Values::filled({2, group == kWholeRows ? 1 : columns / group}, 1)};
      for (const Activations activations : {Activations::kInt8, Activations::kFloat}) {
        if (activations == Activations::kFloat && columns > 512) continue;
        check_batches(target(), context(), layer, constant_rows({2, columns}, {127, -127}),
                      {DType::kF32, activations}, counts);
      }
    }
  }
}

// All of the weights are too small for f16, or too large.
TEST_P(IntLinear, ScalesKeepTheRangeOfF32) {
  constexpr int64_t kCounts[] = {1, 70};
  Random random;
  for (const double deviation : {1e-12, 1e9}) {
    for (const Format& format : {Format{4, 32, true}, Format{8, 128}, Format{4, kWholeRows}}) {
      const Layer layer = Layer::random(random, format, 20, 256, deviation);
      for (LinearSetup setup : kOperands) {
        setup.out_type = DType::kF32;
        check_batches(target(), context(), layer, random.normal({3, 256}, setup.x_type), setup,
                      kCounts);
      }
    }
  }
}

Values with_nan_for_infinity(Values values) {
  for (double& value : values.data) value = std::isinf(value) ? kNan : value;
  return values;
}

// The GPU may add an offset's part apart from the codes', and two infinities can then give NaN.
TEST_P(IntLinear, NanAndInfinityStayInTheirRows) {
  Random random;
  for (const Format& format : {Format{4, 32, false, DType::kF16}, Format{4, 32, true, DType::kF16},
                               Format{8, kWholeRows}, Format{8, kWholeRows, true}}) {
    Layer layer = Layer::random(random, format, 20, 160);
    layer.scale = Values::filled(layer.scale.shape, -0.125);
    const bool may_give_nan = layer.offset && context().device().is_cuda();
    for (const LinearSetup& setup : kOperands) {
      Values x = random.normal({6, 160}, setup.x_type);
      x.at(1, 1) = x.at(5, 44) = kInf;
      x.at(2, 159) = kNan;
      x.at(4, 70) = x.at(5, 45) = -kInf;
      for (const int64_t tokens : {2, 40}) {
        Values found = multiply(context(), layer.place(context(), setup), cycled(x, tokens), setup);
        Values expected = cycled(layer.reference(x, setup.activations), tokens);
        if (may_give_nan) {
          found = with_nan_for_infinity(found);
          expected = with_nan_for_infinity(expected);
        }
        EXPECT_TRUE(
            near(found, expected, tolerance(setup.out_type) + layer.weight_error(target(), setup)))
            << format << ", " << setup << ", M = " << tokens;
      }
    }
  }
}

TEST_P(IntLinear, SameBitsOnEveryRun) {
  Random random;
  for (const Format& format : {kMainFormats[1], kMainFormats[6]}) {
    const Layer layer = Layer::random(random, format, 260, 1024);
    for (const LinearSetup& setup : {kSetups[1], kSetups[3]}) {
      for (const int64_t tokens : {1, 50}) {
        const Values x = random.normal({tokens, 1024}, setup.x_type);
        EXPECT_TRUE(repeats([&](const Context& on) {
          return multiply(on, layer.place(on, setup), x, setup);
        })) << format
            << ", " << setup << ", M = " << tokens;
      }
    }
  }
}

using IntLinearOnCpu = TargetTest;
TRINE_ON_TARGETS(IntLinearOnCpu, cpu_targets());

TEST_P(IntLinearOnCpu, TokensKeepTheirBitsInAnyBatch) {
  Random random;
  for (const Format& format : kMainFormats) {
    const Layer layer = Layer::random(random, format, 67, odd_columns(format));
    const Values x = random.normal({53, odd_columns(format)}, DType::kF32);
    for (const LinearSetup& setup : {kSetups[0], kSetups[3]}) {
      const LinearWeight weight = layer.place(context(), setup);
      const Values batch = multiply(context(), weight, x, setup);
      for (int64_t tokens = 1; tokens <= 7; ++tokens) {
        EXPECT_TRUE(identical(multiply(context(), weight, x.rows(tokens, 2 * tokens), setup),
                              batch.rows(tokens, 2 * tokens)))
            << format << ", " << setup << ", M = " << tokens;
      }
    }
  }
}

testing::AssertionResult drawn_product(Draw& draw) {
  const Format format{draw.one_of({4, 8}), kGroups[draw.integer(0, std::ssize(kGroups) - 1)],
                      draw.one_in(2), draw.float_type()};
  const int64_t tokens = draw.size(draw.one_of({6, 40, 400}));
  int64_t columns = draw.size(tokens < 10 ? 6000 : 1000);
  if (format.group != kWholeRows) columns = (columns / format.group + 1) * format.group;
  const int64_t rows = 1 + draw.size(std::min<int64_t>(200'000 / (columns + 16), 5000));
  Layer layer = Layer::random(draw, format, rows, columns);
  if (draw.one_in(2)) layer.bias = draw.normal({rows}, DType::kF32);

  LinearSetup setup{draw.float_type(), draw.one_of({Activations::kFloat, Activations::kInt8})};
  if (draw.one_in(4)) setup.out_type = DType::kF32;
  setup.x = draw.layout("x", 2);
  setup.out = draw.layout("out", 2);
  const double deviation = draw.one_of({1.0, 1.0, 1e-3, 10.0});
  const Values x = draw.normal({kDistinctTokens, columns}, setup.x_type, deviation);
  draw.note(format, " ", layer.codes.shape, ", ", setup, ", M = ", tokens);

  const Values expected = cycled(layer.reference(x, setup.activations), tokens);
  const Values actual =
      multiply(draw.context, layer.place(draw.context, setup), cycled(x, tokens), setup);
  const double typical = deviation * peak(layer.dense()) * std::sqrt(columns);
  // Rounded weights err in proportion to a typical sum, even if the few actual ones have cancelled.
  const double cancellation = peak(expected) > 0 ? std::max(1.0, typical / 4 / peak(expected)) : 1;
  return near(forgiven(actual, expected, setup.out_type, typical), expected,
              tolerance(setup.out_type) + layer.weight_error(draw.target, setup) * cancellation);
}

const bool kProductsDrawn = add_property({"int_linear", 10, drawn_product});

}  // namespace
}  // namespace trine::test
