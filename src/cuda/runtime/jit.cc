#include "cuda/runtime/jit.h"

#include <cuda.h>
#include <nvrtc.h>

#include <algorithm>
#include <csignal>
#include <map>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "core/fail.h"
#include "cuda/runtime/disk_cache.h"
#include "cuda/runtime/driver.h"

namespace trine::cuda {
namespace {

constexpr int kCudaMajor = CUDA_VERSION / 1000;
constexpr int kOldestArchitecture = 80;

struct Compiler {
  // Some releases of NVRTC look for libnvrtc-builtins only on the library path, so preload it.
  Compiler() {
    int major = 0;
    int minor = 0;
    nvrtcVersion(&major, &minor);
    library.load_neighbour(concat("libnvrtc-builtins.so.", major, ".", minor));
    get_past_signal_handlers();
  }

  // During its first compilation, NVRTC 13.0 installs a handler for these signals that can crash,
  // and afterwards it restores the program's handlers without their flags. So we make the first
  // compilation one that fails at once, on a bad macro name, and restore the handlers ourselves.
  void get_past_signal_handlers() const {
    std::map<int, struct sigaction> handlers{{SIGINT, {}}, {SIGTERM, {}}, {SIGXFSZ, {}}};
    for (auto& [number, handler] : handlers) sigaction(number, nullptr, &handler);
    nvrtcProgram program = nullptr;
    const char* option = "-D1";
    nvrtcCreateProgram(&program, "", "empty.cu", 0, nullptr, nullptr);
    nvrtcCompileProgram(program, 1, &option);
    nvrtcDestroyProgram(&program);
    for (const auto& [number, handler] : handlers) sigaction(number, &handler, nullptr);
  }

  bool knows(int architecture) const {
    int count = 0;
    nvrtcGetNumSupportedArchs(&count);
    std::vector<int> known(count);
    nvrtcGetSupportedArchs(known.data());
    return std::ranges::count(known, architecture) > 0;
  }

  SharedLibrary library = SharedLibrary::of_toolkit("nvrtc", "a fused expression on the GPU");
  TRINE_IMPORT(nvrtcCompileProgram);
  TRINE_IMPORT(nvrtcCreateProgram);
  TRINE_IMPORT(nvrtcDestroyProgram);
  TRINE_IMPORT(nvrtcGetCUBIN);
  TRINE_IMPORT(nvrtcGetCUBINSize);
  TRINE_IMPORT(nvrtcGetErrorString);
  TRINE_IMPORT(nvrtcGetNumSupportedArchs);
  TRINE_IMPORT(nvrtcGetPTX);
  TRINE_IMPORT(nvrtcGetPTXSize);
  TRINE_IMPORT(nvrtcGetProgramLog);
  TRINE_IMPORT(nvrtcGetProgramLogSize);
  TRINE_IMPORT(nvrtcGetSupportedArchs);
  TRINE_IMPORT(nvrtcVersion);
};

const Compiler& compiler() {
  static const Compiler kCompiler;
  return kCompiler;
}

// A GPU newer than NVRTC gets PTX, which the driver compiles, as it does for our other kernels.
std::string compile(const std::string& source, int architecture) {
  const Compiler& nvrtc = compiler();
  nvrtcProgram program = nullptr;
  const auto check = [&](nvrtcResult status) {
    if (status == NVRTC_SUCCESS) return;
    size_t size = 0;
    nvrtc.nvrtcGetProgramLogSize(program, &size);
    std::string log(size, '\0');
    nvrtc.nvrtcGetProgramLog(program, log.data());
    fail<Error::Kind::kDevice>("NVRTC failed with ", nvrtc.nvrtcGetErrorString(status), ": ", log);
  };
  check(nvrtc.nvrtcCreateProgram(&program, source.c_str(), "fused.cu", 0, nullptr, nullptr));
  const std::unique_ptr<nvrtcProgram, decltype(nvrtc.nvrtcDestroyProgram)> owner(
      &program, nvrtc.nvrtcDestroyProgram);
  const bool native = nvrtc.knows(architecture);
  const std::string target =
      native ? concat("-arch=sm_", architecture) : concat("-arch=compute_", kOldestArchitecture);
  const char* options[] = {target.c_str(), "-std=c++17", "-w"};
  check(nvrtc.nvrtcCompileProgram(program, std::size(options), options));
  size_t size = 0;
  check((native ? nvrtc.nvrtcGetCUBINSize : nvrtc.nvrtcGetPTXSize)(program, &size));
  std::string binary(size, '\0');
  check((native ? nvrtc.nvrtcGetCUBIN : nvrtc.nvrtcGetPTX)(program, binary.data()));
  return binary;
}

int architecture_of(int device) {
  int major = 0;
  int minor = 0;
  check_cuda(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device),
             "reading the device's properties");
  check_cuda(cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device),
             "reading the device's properties");
  return 10 * major + minor;
}

CUfunction load_or_compile(int device, const std::string& source, const char* entry) {
  const OutsideCapture outside;
  const Driver& driver = Driver::get();
  const int architecture = architecture_of(device);
  // The key leaves out NVRTC's exact version, so that a cache hit need not load that library.
  const std::string key = concat("// CUDA ", kCudaMajor, " sm_", architecture, "\n", source);
  CUmodule module = nullptr;
  const std::optional<std::string> cached = read_cached(key);
  if (!cached || driver.cuModuleLoadData(&module, cached->data()) != CUDA_SUCCESS) {
    const std::string binary = compile(source, architecture);
    driver.check(driver.cuModuleLoadData(&module, binary.data()), "loading a fused kernel");
    write_cached(key, binary);
  }
  CUfunction function = nullptr;
  driver.check(driver.cuModuleGetFunction(&function, module, entry), "loading a fused kernel");
  return function;
}

}  // namespace

std::string working_compiler_path() {
  compile("__global__ void nothing() {}", kOldestArchitecture);
  return compiler().library.path();
}

void* load_function(int device, const std::string& source, const char* entry) {
  static std::mutex mutex;
  static std::map<std::pair<int, std::string>, CUfunction> loaded;
  const std::scoped_lock lock(mutex);
  CUfunction& function = loaded[{device, source}];
  if (function == nullptr) function = load_or_compile(device, source, entry);
  return function;
}

void launch_function(const Gpu& gpu, void* function, const Grid& grid, void* parameter) {
  CUlaunchAttribute early{};
  early.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
  early.value.programmaticStreamSerializationAllowed = 1;
  const CUlaunchConfig config{grid.blocks.x,
                              grid.blocks.y,
                              grid.blocks.z,
                              static_cast<unsigned>(grid.threads),
                              1,
                              1,
                              static_cast<unsigned>(grid.shared_bytes),
                              gpu.stream,
                              &early,
                              gpu.starts_early(grid) ? 1U : 0U};
  const Driver& driver = Driver::get();
  driver.check(
      driver.cuLaunchKernelEx(&config, static_cast<CUfunction>(function), &parameter, nullptr),
      "launching a fused kernel");
}

}  // namespace trine::cuda
