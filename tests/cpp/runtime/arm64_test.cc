// scripts/test-arm also runs this on a processor that reports no AES.
#ifdef __aarch64__
#include <gtest/gtest.h>

#include "cpu/isa/target.h"

namespace trine::test {

TEST(Arm64, AlwaysHasNeon) {
  EXPECT_EQ(cpu::choose_target(cpu::supported_targets(), "neon").simd, cpu::Simd::kNeon);
}

}  // namespace trine::test
#endif
