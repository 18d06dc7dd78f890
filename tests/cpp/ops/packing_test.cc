// Integer weights, and the packing of every kind of weight where its source lies.
#include "ops/packing.h"

#include <algorithm>
#include <cmath>

#include "harness/ternary.h"
#include "trine/linear.h"

namespace trine::test {
namespace {

const Layout kLayouts[] = {{}, {.order = {1, 0}}, kScattered, kReversed};

class Packing : public TargetTest {
 protected:
  TestTensor here(DType dtype, const Values& values, const Layout& layout = {}) const {
    return {context(), dtype, values, layout};
  }

  Values exported(const IntWeight& weight, void (IntWeight::*part)(const Tensor&) const) const {
    const bool codes = part == &IntWeight::codes;
    const TestTensor out(host_, codes ? DType::kI8 : DType::kF32,
                         codes ? weight.shape() : weight.scale_shape(), kScattered);
    (weight.*part)(out);
    return out.read();
  }

  // make(source) must give the same bytes for a source on the device as for one on the host.
  template <class Make>
  void expect_same_tiles(DType dtype, const Values& source, const Make& make) const {
    const auto tiles = [&](const TestTensor& tensor) {
      const PackedWeight weight = PackedWeight::of(make(tensor.view()));
      return std::pair(values_of(on_host(context(), weight.tiles.view).view), weight.scale_shape);
    };
    const auto [expected, scale_shape] = tiles({host_, dtype, source});
    for (const Layout& layout : kLayouts) {
      const auto [actual, actual_shape] = tiles(here(dtype, source, layout));
      EXPECT_TRUE(identical(actual, expected)) << dtype << source.shape;
      EXPECT_EQ(actual_shape, scale_shape);
    }
  }

  Random random_;
  const Context host_;
};
TRINE_ON_TARGETS(Packing, fast_targets());

TEST_P(Packing, GivesTritsTheTilesThatTheHostDoes) {
  for (const Dims& shape : {Dims{1, 1}, Dims{67, 300}}) {
    expect_same_tiles(DType::kI8, random_.integers(shape, -1, 1), [&](const Tensor& trits) {
      return TernaryWeight::from_trits(context(), trits, 0.5F);
    });
    expect_same_tiles(DType::kU8, random_.integers(shape, 0, 255), [&](const Tensor& data) {
      return TernaryWeight::from_packed(context(), data, PackedFormat::kRow2);
    });
    Values bytes = random_.integers(shape, 0, 80);  // Four digits in base 3 become four fields.
    for (double& byte : bytes.data) {
      const int n = static_cast<int>(byte);
      byte = n % 3 | n / 3 % 3 << 2 | n / 9 % 3 << 4 | n / 27 << 6;
    }
    expect_same_tiles(DType::kU8, bytes, [&](const Tensor& data) {
      return TernaryWeight::from_packed(context(), data, PackedFormat::kHf);
    });
  }
}

TEST_P(Packing, GivesTernaryFloatsTheTilesThatTheHostDoes) {
  const auto from_dense = [&](const Tensor& m) { return TernaryWeight::from_dense(context(), m); };
  const auto quantize = [&](const Tensor& m) { return TernaryWeight::quantize(context(), m); };
  for (const DType dtype : kFloatTypes) {
    expect_same_tiles(dtype, random_.normal({19, 201}, dtype), quantize);
    for (const auto& [columns, scales] :
         {std::pair{100, Dims{}}, {100, Dims{19}}, {256, Dims{19, 2}}, {192, Dims{19, 3}}}) {
      const Values scale = random_.integers(scales, scales.size() == 0 ? 1 : 0, 9);
      expect_same_tiles(dtype, dense_of(random_.integers({19, columns}, -1, 1), scale), from_dense);
    }
  }
  expect_same_tiles(DType::kF32, {{1, 4}, {0.5, -0.5, 2.25, -0.75}}, quantize);  // Two ties.
}

TEST_P(Packing, GivesIntegersTheTilesThatTheHostDoes) {
  for (const int bits : {4, 8}) {
    const TestTensor scale = here(DType::kF32, random_.normal({67, 9}, DType::kF32), kReversed);
    const int most = (1 << (bits - 1)) - 1;
    expect_same_tiles(DType::kI8, random_.integers({67, 144}, -most - 1, most),
                      [&](const Tensor& codes) {
                        return IntWeight::from_codes(context(), codes, scale, bits, scale.view());
                      });
    // The deviations give scales that are normal in f16, subnormal, and too large for it.
    for (const auto& [dtype, deviation] :
         {std::pair{DType::kF16, 1.0}, {DType::kF32, 2e-4}, {DType::kBF16, 1e6}}) {
      for (const auto& [columns, group] :
           {std::pair<int, std::optional<int64_t>>{131, {}}, {48, 16}, {512, 256}}) {
        Values matrix = random_.normal({18, columns}, dtype, deviation);
        std::fill_n(&matrix.at(1), columns, 0);
        expect_same_tiles(dtype, matrix, [&, width = group](const Tensor& floats) {
          return IntWeight::quantize(context(), floats, bits, width);
        });
      }
    }
  }
}

TEST_P(Packing, KeepsCodesScalesAndOffsetsThroughAMove) {
  for (const auto& [shape, scales] :
       {std::pair{Dims{1, 1}, Dims{1}}, {{70, 131}, {70, 1}}, {{17, 48}, {17, 3}}, {{3, 0}, {3}}}) {
    for (const DType dtype : kFloatTypes) {
      const int bits = dtype == DType::kF16 ? 4 : 8;
      const Values codes = random_.integers(shape, -(1 << (bits - 1)), (1 << (bits - 1)) - 1);
      const Values scale = random_.normal(scales, dtype);
      const Values offset = random_.normal(scales, dtype);
      const IntWeight weight =
          IntWeight::from_codes(context(), here(DType::kI8, codes), here(dtype, scale, kScattered),
                                bits, TestTensor(host_, dtype, offset).view());
      EXPECT_EQ(weight.device(), context().device());
      for (const IntWeight& moved : {weight.to(host_), weight.to(host_).to(context())}) {
        EXPECT_EQ(std::pair(moved.bits(), moved.has_offset()), std::pair(bits, true));
        EXPECT_TRUE(identical(exported(moved, &IntWeight::codes), codes));
        EXPECT_TRUE(identical(exported(moved, &IntWeight::scale), scale));
        EXPECT_TRUE(identical(exported(moved, &IntWeight::offset), offset));
      }
    }
  }
}

TEST_P(Packing, RoundsToTheNearestCodeAtTheLeastScaleThatClipsNothing) {
  for (const int bits : {4, 8}) {
    for (const double deviation : {1e-30, 1e-3, 1.0, 1e30}) {
      const Values matrix = random_.normal({5, 96}, DType::kF32, deviation);
      const IntWeight weight = IntWeight::quantize(context(), here(DType::kF32, matrix), bits, 32);
      const Values codes = exported(weight, &IntWeight::codes);
      const Values scales = exported(weight, &IntWeight::scale);
      ASSERT_EQ(scales.shape, Dims({5, 3}));
      EXPECT_TRUE(identical(exported(weight, &IntWeight::offset), Values::filled({5, 3}, 0)));
      EXPECT_TRUE(identical(scales.rounded(DType::kBF16), scales));
      const bool in_f16 = deviation >= 1e-3 && deviation <= 1;
      EXPECT_EQ(PackedWeight::of(weight).panels.half_scales, in_f16);
      for (int64_t group = 0; group < scales.size(); ++group) {
        const double scale = scales.data[group];
        double least = 0;
        for (int64_t i = 32 * group; i < 32 * (group + 1); ++i) {
          const double value = matrix.data[i];
          least = std::max(least, std::abs(value) / ((1 << (bits - 1)) - (value > 0 ? 1 : 0)));
          EXPECT_LE(std::abs(codes.data[i] - value / scale), 0.5 + 1e-5);
        }
        EXPECT_GE(scale, least * (1 - 0x1p-23));
        EXPECT_LE(scale, least * (1 + 0x1p-7) + (in_f16 ? 0x1p-24 : 0));
      }
    }
  }
}

TEST_P(Packing, RoundsTiesToEvenAndLeavesZerosAlone) {
  const Values matrix{{2, 6}, {-16, 14, 1, 3, -1, -5, 0, 0, -0.0, 0, 0, 0}};
  const IntWeight weight = IntWeight::quantize(context(), here(DType::kF32, matrix), 4, {});
  EXPECT_TRUE(identical(exported(weight, &IntWeight::scale), Values::list({2, 0})));
  EXPECT_TRUE(identical(exported(weight, &IntWeight::codes),
                        {{2, 6}, {-8, 7, 0, 2, 0, -2, 0, 0, 0, 0, 0, 0}}));
}

TEST_P(Packing, NamesTheValueThatItRefuses) {
  Values values = Values::filled({40, 160}, 1);
  const TestTensor scale = here(DType::kF32, Values::filled({40}, 1));
  for (const int bad : {8, -9, -128}) {
    values.at(33, 159) = bad;
    EXPECT_TRUE(
        throws([&] { IntWeight::from_codes(context(), here(DType::kI8, values), scale, 4); },
               {"IntWeight.from_codes: codes", "-8 to 7", concat("got ", bad, " at [33, 159]")}));
  }
  for (const double bad : {kNan, kInf, -kInf}) {
    values.at(33, 159) = bad;
    EXPECT_TRUE(throws([&] { IntWeight::quantize(context(), here(DType::kF16, values), 8, 32); },
                       {"IntWeight.quantize: matrix holds NaN or infinity in row 33"}));
  }
}

}  // namespace
}  // namespace trine::test
