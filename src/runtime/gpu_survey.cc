#include "runtime/gpu_survey.h"

#include <algorithm>

#include "core/fail.h"

namespace trine {
namespace {

std::string version_text(int version) { return concat(version / 1000, ".", version % 1000 / 10); }

std::string old_driver(const GpuSurvey& survey, int needed) {
  return concat("the NVIDIA driver is too old: it supports CUDA ",
                version_text(survey.driver_version), ", and this build of trine needs ",
                version_text(needed));
}

// Returns an empty string for a GPU that trine can run on.
std::string why_unusable(const GpuSurvey& survey, const GpuSurvey::Gpu& gpu) {
  if (!gpu.error.empty()) return gpu.error;
  if (gpu.major < 8) {
    return concat(gpu.name, " is too old: its compute capability is ", gpu.major, ".", gpu.minor,
                  ", and trine needs 8.0");
  }
  // The build has machine code up to Hopper. For a later GPU the driver must compile its PTX, which
  // an older minor version cannot read.
  if (gpu.major > 9 && survey.driver_version < survey.built_version) {
    return concat(old_driver(survey, survey.built_version), " on ", gpu.name);
  }
  return "";
}

}  // namespace

std::string why_no_gpus(const GpuSurvey& survey) {
  if (survey.built_version == 0) {
    return "trine was built without CUDA; rebuild it with TRINE_CUDA=ON";
  }
  if (survey.driver_version == 0) return "this machine has no NVIDIA driver for CUDA";
  if (survey.error.empty()) return "the NVIDIA driver finds no GPU for CUDA";
  // A CUDA runtime works with any driver of its own major version, or of a later one.
  const int needed = survey.built_version / 1000 * 1000;
  if (survey.driver_version < needed) return old_driver(survey, needed);
  return concat("the NVIDIA driver cannot list the GPUs: ", survey.error);
}

void require_usable(const GpuSurvey& survey, int index) {
  std::string cause;
  if (survey.gpus.empty()) {
    cause = why_no_gpus(survey);
  } else if (index < 0 || index >= std::ssize(survey.gpus)) {
    cause = concat("this machine has ", survey.gpus.size(), " GPUs");
  } else {
    cause = why_unusable(survey, survey.gpus[index]);
  }
  if (!cause.empty()) fail<Error::Kind::kDevice>("cannot use cuda:", index, ": ", cause);
}

DefaultDevice default_device(const GpuSurvey& survey) {
  std::string causes =
      survey.driver_version > 0 && !survey.error.empty() ? why_no_gpus(survey) : "";
  for (int index = 0; index < std::ssize(survey.gpus); ++index) {
    const std::string cause = why_unusable(survey, survey.gpus[index]);
    if (cause.empty()) return {Device::cuda(index)};
    // A machine's GPUs are often all alike.
    if (causes.find(cause) == std::string::npos)
      causes += concat(causes.empty() ? "" : "; ", cause);
  }
  return {Device::cpu(), causes.empty() ? "" : concat("running on the CPU, because ", causes)};
}

// On an integrated GPU the driver counts the page cache as used, although the operating system
// gives it up on demand. Reading a model's files is enough to fill that cache.
size_t allocatable_bytes(const GpuMemory& memory, size_t host_free) {
  return memory.integrated ? std::max(memory.free, std::min(host_free, memory.total)) : memory.free;
}

}  // namespace trine
