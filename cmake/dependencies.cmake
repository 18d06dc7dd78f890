# Each C++ dependency comes from the system when it is there, else from a pinned archive.
include(FetchContent)

macro(trine_dependency name version debian_package url sha256)
  find_package(${name} ${version} QUIET)
  if(NOT ${name}_FOUND)
    # Downloaded here, not by FetchContent, so that a failure can say what to install.
    get_filename_component(archive "${url}" NAME)
    set(archive "${PROJECT_BINARY_DIR}/downloads/${name}-${archive}")
    if(NOT EXISTS "${archive}")
      file(DOWNLOAD "${url}" "${archive}.part" STATUS status INACTIVITY_TIMEOUT 30)
      list(POP_FRONT status code)
      if(NOT code EQUAL 0)
        message(FATAL_ERROR "${name} ${version} or later is not installed, and downloading it "
                            "failed (${status}). Install the package ${debian_package}.")
      endif()
      file(RENAME "${archive}.part" "${archive}")
    endif()
    FetchContent_Declare(${name} URL "${archive}" URL_HASH SHA256=${sha256} SYSTEM)
    FetchContent_MakeAvailable(${name})
  endif()
endmacro()

find_package(Threads REQUIRED)

foreach(part CONTRIB EXAMPLES INSTALL TESTS)
  set(HWY_ENABLE_${part} OFF)
endforeach()
set(HWY_FORCE_STATIC_LIBS ON)
trine_dependency(hwy 1.0.3 libhwy-dev
  https://github.com/google/highway/archive/refs/tags/1.2.0.tar.gz
  7e0be78b8318e8bdbf6fa545d2ecb4c90f947df03f7aadc42c1967f019e63343)
if(NOT TARGET hwy::hwy)
  add_library(hwy::hwy ALIAS hwy)
endif()

trine_dependency(nlohmann_json 3.10 nlohmann-json3-dev
  https://github.com/nlohmann/json/releases/download/v3.11.3/json.tar.xz
  d6c65aca6b1ed68e7a182f4757257b107ae403032760ed6ef121c9d55e81757d)

if(TRINE_TESTS)
  set(INSTALL_GTEST OFF)
  trine_dependency(GTest 1.11 libgtest-dev
    https://github.com/google/googletest/archive/refs/tags/v1.14.0.tar.gz
    8ad598c73ad796e0d8280b082cebd82a630d73e73cd3c70057938a6501bba5d7)
endif()

if(TRINE_CUDA)
  set(CMAKE_CUDA_STANDARD 20)
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
  enable_language(CUDA)
  # sm_80 with PTX serves every later GPU; sm_90a is native on Hopper. Set any earlier, this would
  # keep CMake from caching the default that a parent project's own CUDA code needs.
  set(CMAKE_CUDA_ARCHITECTURES 80 90a-real)
  # CMake 3.25.1, which Debian 12 has, does not know this flag yet.
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
  find_package(CUDAToolkit 12.4 REQUIRED)
endif()
