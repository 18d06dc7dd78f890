// The choice of a target, and what contexts share.
#include <algorithm>
#include <chrono>
#include <thread>

#include "cpu/isa/target.h"
#include "harness/targets.h"
#include "runtime/array.h"

namespace trine::test {
namespace {

// This is the one place that reports what the other suites leave out.
TEST(Targets, AllRunOnThisMachine) {
  const std::vector<Target> targets = cpu_targets();
  ASSERT_EQ(targets.back().forced, "portable");
  std::string missing;
  for (const char* name : {"amx", "avx512_vnni", "avx512", "avx2_vnni", "avx2", "sse4", "neon_i8mm",
                           "neon_dot", "neon"}) {
    if (std::ranges::count(targets, name, &Target::forced) == 0) missing += concat(" cpu_", name);
  }
  if (cuda_device_count() == 0) missing += ", and every GPU target";
  if (!missing.empty()) GTEST_SKIP() << "untested, as this machine lacks them:" << missing;
}

TEST(CpuTargets, TheBestIsChosenUnlessOneIsForced) {
  const std::vector<cpu::Target> supported{{.name = "avx2"}, {.name = "portable"}};
  EXPECT_EQ(cpu::choose_target(supported, "").name, "avx2");
  EXPECT_EQ(cpu::choose_target(supported, "portable").name, "portable");
  EXPECT_TRUE(throws([&] { cpu::choose_target(supported, "avx512"); },
                     {"TRINE_CPU_TARGET", "avx2, portable", "'avx512'"}));
}

TEST(ContextOptions, AreChecked) {
  EXPECT_TRUE(throws([] { Context(Device::cpu(), {.threads = -1}); }, {"threads", "got -1"}));
  const Device absent = Device::cuda(cuda_device_count());
  EXPECT_TRUE(throws([&] { const Context context(absent); }, {concat("cannot use ", absent)},
                     Error::Kind::kDevice));
}

using Contexts = TargetTest;
TRINE_ON_ALL_TARGETS(Contexts);

TEST_P(Contexts, TakeTheForcedTarget) {
  const std::string description = context().description();
  EXPECT_EQ(context().device(), target().device);
  EXPECT_NE(description.find(target().forced + (on_gpu() ? ")" : ",")), std::string::npos)
      << description;
}

TEST_P(Contexts, RefuseAnUnknownTarget) {
  EXPECT_TRUE(throws([&] { Target{target().device, "z80"}.make_context(); },
                     {"_TARGET must be", target().forced, "'z80'"}));
}

TEST_P(Contexts, AreCheckedWhileAnotherIsRecorded) {
  const Context recorded = target().make_context();
  std::jthread checker;
  const std::function<void()> replay = record(recorded, [&] {
    if (checker.joinable()) return;  // The CPU runs this again at each replay.
    checker = std::jthread([&] { EXPECT_NO_THROW(context().check()); });
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  });
  EXPECT_NO_THROW(replay());
}

}  // namespace
}  // namespace trine::test
