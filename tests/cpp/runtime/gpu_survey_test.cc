// The choice of a device, on machines that are given as facts.
#include "runtime/gpu_survey.h"

#include "harness/targets.h"

namespace trine::test {
namespace {

const GpuSurvey::Gpu kT4{"Tesla T4", 7, 5}, kA100{"A100", 8, 0}, kH100{"H100", 9, 0},
    kRtx5090{"RTX 5090", 12, 0};

testing::AssertionResult refuses(const GpuSurvey& survey, int index, const std::string& cause) {
  return throws([&] { require_usable(survey, index); },
                {concat("cannot use cuda:", index, ": ", cause)}, Error::Kind::kDevice);
}

TEST(GpuSurvey, AMachineWithNoGpuTakesTheCpuInSilence) {
  const std::pair<GpuSurvey, const char*> machines[] = {
      {{}, "trine was built without CUDA"},
      {{13000, 0, "driver version is insufficient"}, "this machine has no NVIDIA driver for CUDA"},
      {{13000, 13000}, "the NVIDIA driver finds no GPU"},
      {{13000, 12020}, "the NVIDIA driver finds no GPU"},
  };
  for (const auto& [survey, cause] : machines) {
    EXPECT_EQ(default_device(survey).device, Device::cpu());
    EXPECT_EQ(default_device(survey).warning, "");
    EXPECT_TRUE(refuses(survey, 0, cause));
  }
}

TEST(GpuSurvey, AGpuThatCannotBeUsedGivesTheCpuAndItsCauseOnce) {
  const std::pair<GpuSurvey, std::string> machines[] = {
      {{13000, 13000, "", {kT4, kT4}},
       "Tesla T4 is too old: its compute capability is 7.5, and trine needs 8.0"},
      {{13010, 12020, "driver version is insufficient"},
       "the NVIDIA driver is too old: it supports CUDA 12.2, and this build of trine needs 13.0"},
      {{12090, 12080, "", {kRtx5090}},
       "the NVIDIA driver is too old: it supports CUDA 12.8, and this build of trine needs 12.9 on "
       "RTX 5090"},
      {{13010, 13000, "unknown error"}, "the NVIDIA driver cannot list the GPUs: unknown error"},
      {{13000, 13000, "", {{"", 0, 0, "the GPU is lost"}}}, "the GPU is lost"},
  };
  for (const auto& [survey, cause] : machines) {
    EXPECT_EQ(default_device(survey).device, Device::cpu());
    EXPECT_EQ(default_device(survey).warning, "running on the CPU, because " + cause);
    EXPECT_TRUE(refuses(survey, 0, cause));
  }
}

TEST(GpuSurvey, TheFirstUsableGpuIsChosen) {
  const std::pair<GpuSurvey, int> machines[] = {
      {{13000, 13000, "", {kA100, kH100}}, 0},
      {{13000, 13000, "", {kT4, kA100, kH100}}, 1},
      {{12090, 12040, "", {kRtx5090, kT4, kH100}}, 2},
      {{12090, 12090, "", {kRtx5090}}, 0},
  };
  for (const auto& [survey, index] : machines) {
    EXPECT_EQ(default_device(survey).device, Device::cuda(index));
    EXPECT_EQ(default_device(survey).warning, "");
    EXPECT_NO_THROW(require_usable(survey, index));
    EXPECT_TRUE(refuses(survey, 3, concat("this machine has ", survey.gpus.size(), " GPUs")));
  }
}

TEST(GpuSurvey, OnlyAnIntegratedGpuCountsThePageCacheAsFree) {
  EXPECT_EQ(allocatable_bytes({.free = 2, .total = 120}, 75), 2U);
  EXPECT_EQ(allocatable_bytes({.free = 2, .total = 120, .integrated = true}, 75), 75U);
  EXPECT_EQ(allocatable_bytes({.free = 2, .total = 60, .integrated = true}, 75), 60U);
  EXPECT_EQ(allocatable_bytes({.free = 90, .total = 120, .integrated = true}, 8), 90U);
}

}  // namespace
}  // namespace trine::test
