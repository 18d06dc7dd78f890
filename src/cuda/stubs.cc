#include "core/fail.h"
#include "runtime/backend.h"
#include "runtime/devices.h"

namespace trine::cuda {
namespace {

[[noreturn]] void refuse(int device) {
  fail<Error::Kind::kDevice>("cannot use cuda:", device, ": ", why_no_gpus(survey_gpus()));
}

}  // namespace

GpuSurvey survey_gpus() { return {}; }
int device_count() { return 0; }
std::unique_ptr<Backend> make_backend(int device, void* /*stream*/) { refuse(device); }
Probe make_probe(int device, ProbeKind /*kind*/, Scratch /*memory*/) { refuse(device); }
std::map<std::string, std::string> describe_libraries() { return {}; }

}  // namespace trine::cuda
