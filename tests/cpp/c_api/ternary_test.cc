#include "harness/ternary.h"
#include "harness/c_api.h"

namespace trine::test {
namespace {

using Weight = Owned<trine_ternary_weight>;

class CTernary : public CApiTest {
 protected:
  trine_ternary_weight_args source(const trine_tensor* data, trine_weight_format format) const {
    return {sizeof(trine_ternary_weight_args), data, format, 0, nullptr, nullptr};
  }

  Weight create(const trine_ternary_weight_args& args) const {
    trine_ternary_weight* weight = nullptr;
    EXPECT_TRUE(ok(trine_ternary_weight_create(c_context, &args, &weight)));
    return {weight, trine_ternary_weight_destroy};
  }

  // The data in this format, and the scales.
  std::pair<Values, Values> exported(const Weight& weight, trine_weight_format format,
                                     const Dims& shape, const Dims& scale_shape = {}) {
    const TestTensor data(cpu, format == TRINE_WEIGHT_TRITS ? DType::kI8 : DType::kU8, shape);
    const TestTensor scales(cpu, DType::kF32, scale_shape);
    const trine_ternary_weight_export_args args{sizeof(args), c(data), format, 0, c(scales)};
    EXPECT_TRUE(ok(trine_ternary_weight_export(weight.get(), &args)));
    return {data.read(), scales.read()};
  }

  const Context cpu;
  const Values trits{{4, 4}, {1, -1, 0, 1, 0, 0, 1, -1, -1, 1, 1, 0, 1, 0, -1, -1}};
};
TRINE_ON_TARGETS(CTernary, each_device());

TEST_P(CTernary, LinearMatchesTheReference) {
  Random random;
  const LinearProblem problem{random.normal({3, 128}, DType::kF32),
                              random.integers({8, 128}, -1, 1), random.integers({8, 2}, 1, 4),
                              random.normal({8}, DType::kF32)};
  auto from = source(input(problem.trits, DType::kI8), TRINE_WEIGHT_TRITS);
  from.scales = input(problem.scale);
  const Weight weight = create(from);

  auto info = blank<trine_ternary_weight_info>();
  ASSERT_TRUE(ok(trine_ternary_weight_get_info(weight.get(), &info)));
  EXPECT_EQ(Dims(info.shape), problem.trits.shape);
  EXPECT_EQ(Dims(std::span(info.scale_shape, info.scale_rank)), problem.scale.shape);
  EXPECT_EQ(info.nbytes, make_weight(context(), problem.trits, problem.scale).nbytes());
  EXPECT_EQ(info.device, device());

  auto args = blank<trine_ternary_linear_args>();
  args.x = input(problem.x);
  args.weight = weight.get();
  args.bias = input(*problem.bias);
  for (const Activations activations : {Activations::kFloat, Activations::kInt8}) {
    const TestTensor out(context(), DType::kF32, Dims{3, 8});
    args.out = c(out);
    ASSERT_TRUE(run(trine_ternary_linear, trine_ternary_linear_scratch, args));
    EXPECT_TRUE(near(out.read(), problem.reference(activations), tolerance(DType::kF32)));
    ++args.activations;
  }
  EXPECT_TRUE(fails(trine_ternary_linear(c_context, &args),
                    "trine_ternary_linear: activations must be a trine_activations from 0 to 1"));
}

TEST_P(CTernary, PackingsGoInAndOut) {
  const Values row2{{4, 1}, {0b01'00'10'01, 0b10'01'00'00, 0b00'01'01'10, 0b10'10'00'01}};
  const Values hf{{1, 4}, {0b10'00'01'10, 0b01'10'01'00, 0b00'10'10'01, 0b00'01'00'10}};
  const float zero = 0;
  for (const auto& [format, bytes] : {std::pair{TRINE_WEIGHT_ROW2, row2}, {TRINE_WEIGHT_HF, hf}}) {
    auto from = source(input(bytes, DType::kU8), format);
    const auto [unpacked, scale] = exported(create(from), TRINE_WEIGHT_TRITS, trits.shape);
    EXPECT_TRUE(identical(unpacked, trits));
    EXPECT_EQ(scale.at(), 1);
    from.scale = &zero;
    const auto [packed, given_scale] = exported(create(from), format, bytes.shape);
    EXPECT_TRUE(identical(packed, bytes));
    EXPECT_EQ(given_scale.at(), 0);
  }
}

TEST_P(CTernary, FloatsFindTheirOwnScale) {
  const trine_tensor* matrix = input(dense_of(trits, Values::filled({}, 2)));
  // 11 of the 16 weights are not 0.
  for (const auto& [format, scale] :
       {std::pair{TRINE_WEIGHT_DENSE, 2.0F}, {TRINE_WEIGHT_QUANTIZE, 2.0F * 11 / 16}}) {
    auto from = source(matrix, format);
    const auto [found, found_scale] = exported(create(from), TRINE_WEIGHT_TRITS, trits.shape);
    EXPECT_TRUE(identical(found, trits));
    EXPECT_EQ(found_scale.at(), scale);
    from.scale = &scale;
    trine_ternary_weight* weight = nullptr;
    EXPECT_TRUE(fails(trine_ternary_weight_create(c_context, &from, &weight), "finds its own"));
    from.format = 5;
    EXPECT_TRUE(fails(trine_ternary_weight_create(c_context, &from, &weight), "format must be"));
  }
}

TEST_P(CTernary, ACopyOutlivesItsSourceAndItsContext) {
  const auto args = blank<trine_context_args>();
  trine_context* host = nullptr;
  ASSERT_TRUE(ok(trine_context_create(&args, &host)));
  trine_ternary_weight* copy = nullptr;
  EXPECT_TRUE(ok(trine_ternary_weight_to(
      host, create(source(input(trits, DType::kI8), TRINE_WEIGHT_TRITS)).get(), &copy)));
  trine_context_destroy(host);
  const Weight weight(copy, trine_ternary_weight_destroy);
  auto info = blank<trine_ternary_weight_info>();
  ASSERT_TRUE(ok(trine_ternary_weight_get_info(copy, &info)));
  EXPECT_EQ(info.device, TRINE_DEVICE_CPU);
  EXPECT_TRUE(identical(exported(weight, TRINE_WEIGHT_TRITS, trits.shape).first, trits));
}

TEST_P(CTernary, AFailedExportWritesNothing) {
  const Weight weight = create(source(input(trits, DType::kI8), TRINE_WEIGHT_TRITS));
  const TestTensor data(cpu, DType::kU8, Dims{4, 1});
  const TestTensor scales(cpu, DType::kF32, Dims{});
  trine_ternary_weight_export_args args{sizeof(args), c(data), TRINE_WEIGHT_HF, 0, c(scales)};
  EXPECT_TRUE(
      fails(trine_ternary_weight_export(weight.get(), &args), "= [1, 4], got shape [4, 1]"));
  args.format = TRINE_WEIGHT_DENSE;
  EXPECT_TRUE(fails(trine_ternary_weight_export(weight.get(), &args), "from 0 to 2, got 3"));
  EXPECT_TRUE(identical(scales.read(), Values::filled({}, kNan)));
}

}  // namespace
}  // namespace trine::test
