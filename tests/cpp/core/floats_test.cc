// The 16-bit types against their definitions, on the host and as the kernels convert them.
#include "core/floats.h"

#include <cmath>

#include "harness/targets.h"
#include "ops/decoder_ops.h"

namespace trine::test {
namespace {

struct Format {
  uint32_t infinity() const { return 0x7FFFU >> fraction_bits << fraction_bits; }

  // Takes the bits of infinity for the power of two that would come next.
  double magnitude(uint32_t bits) const {
    const int bias = (1 << (14 - fraction_bits)) - 1;
    const auto exponent = static_cast<int>(bits >> fraction_bits);
    const double fraction = std::ldexp(bits % (1U << fraction_bits), -fraction_bits);
    return exponent == 0 ? std::ldexp(fraction, 1 - bias)
                         : std::ldexp(1 + fraction, exponent - bias);
  }

  double value(uint32_t bits) const {
    const uint32_t rest = bits & 0x7FFFU;
    const double size = rest < infinity() ? magnitude(rest) : rest == infinity() ? kInf : kNan;
    return bits == rest ? size : -size;
  }

  Values all_values() const {
    Values values = Values::filled({1, 65536}, 0);
    for (uint32_t bits = 0; bits < 65536; ++bits) values.data[bits] = value(bits);
    return values;
  }

  // Each midpoint of two neighbours and the f32 on either side of it, and what they round to.
  std::pair<Values, Values> roundings() const {
    constexpr double kLargest = std::numeric_limits<float>::max();
    std::vector<double> from{kNan, kInf, -kInf, kLargest, 0x1p-149, -0.0};
    std::vector<double> to{kNan, kInf, -kInf, kInf, 0, -0.0};
    for (uint32_t bits = 0; bits < infinity(); ++bits) {
      const auto tie = static_cast<float>((magnitude(bits) + magnitude(bits + 1)) / 2);
      for (const double sign : {1, -1}) {
        from.insert(from.end(), {sign * magnitude(bits), sign * std::nextafter(tie, 0.0F),
                                 sign * tie, sign * std::nextafter(tie, INFINITY)});
        to.insert(to.end(), {sign * value(bits), sign * value(bits), sign * value(bits + bits % 2),
                             sign * value(bits + 1)});
      }
    }
    const Dims shape{1, std::ssize(from)};
    return {{shape, from}, {shape, to}};
  }

  DType dtype;
  int fraction_bits;
};

constexpr Format kFormats[] = {{DType::kF16, 10}, {DType::kBF16, 7}};

TEST(HostFloats, EveryValueWidensExactly) {
  std::vector<uint16_t> patterns;
  for (uint32_t bits = 0; bits < 65536; ++bits) patterns.push_back(static_cast<uint16_t>(bits));
  for (const Format& format : kFormats) {
    EXPECT_TRUE(identical(values_of(Tensor(patterns.data(), format.dtype, {1, 65536})),
                          format.all_values()))
        << format.dtype;
  }
}

TEST(HostFloats, RoundToNearestWithTiesToEven) {
  for (const Format& format : kFormats) {
    const auto [from, to] = format.roundings();
    EXPECT_TRUE(identical(from.rounded(format.dtype), to)) << format.dtype;
  }
}

TEST(HostFloats, NanWithOnlyLowBitsStaysNan) {
  for (const uint32_t word : {0x7F800001U, 0xFFFFFFFFU}) {
    EXPECT_TRUE(std::isnan(static_cast<float>(F16(std::bit_cast<float>(word)))));
    EXPECT_TRUE(std::isnan(static_cast<float>(BF16(std::bit_cast<float>(word)))));
  }
}

class KernelFloats : public TargetTest {
 protected:
  // An embedding of one row is a plain conversion.
  Values convert(const Values& values, DType from, DType to) const {
    const TestTensor out(context(), to, values.shape);
    embedding(context(), TestTensor(context(), from, values),
              TestTensor(context(), DType::kI32, Values::list({0})), out);
    return out.read();
  }
};
TRINE_ON_ALL_TARGETS(KernelFloats);

TEST_P(KernelFloats, EveryValueWidensExactly) {
  for (const Format& format : kFormats) {
    const Values values = format.all_values();
    EXPECT_TRUE(identical(convert(values, format.dtype, DType::kF32), values)) << format.dtype;
  }
}

TEST_P(KernelFloats, RoundToNearestWithTiesToEven) {
  for (const Format& format : kFormats) {
    const auto [from, to] = format.roundings();
    EXPECT_TRUE(identical(convert(from, DType::kF32, format.dtype), to)) << format.dtype;
  }
}

}  // namespace
}  // namespace trine::test
