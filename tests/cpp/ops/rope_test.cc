// RoPE, fused with the norms of q and k and with the write to the KV cache.
#include <algorithm>
#include <cmath>

#include "harness/norm.h"
#include "harness/targets.h"
#include "ops/decoder_ops.h"

namespace trine::test {
namespace {

void rotate(double* head, const double* angles, int64_t half) {
  for (int64_t i = 0; i < half; ++i) {
    const double low = head[i];
    head[i] = low * angles[i] - head[half + i] * angles[half + i];
    head[half + i] = head[half + i] * angles[i] + low * angles[half + i];
  }
}

class Rope : public TargetTest {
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

  Random random_;
};

TEST_P(Rope, NormalisesRotatesAndFillsTheCache) {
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

TRINE_ON_ALL_TARGETS(Rope);

}  // namespace
}  // namespace trine::test
