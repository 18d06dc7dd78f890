# A project of its own, for clang: only the readers of a model's files, under sanitizers.
cmake_minimum_required(VERSION 3.25)
project(trine_fuzz LANGUAGES CXX)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
find_package(nlohmann_json REQUIRED)

set(sanitizers -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all)
add_compile_options(-O1 -gline-tables-only -D_GLIBCXX_ASSERTIONS ${sanitizers})
add_link_options(${sanitizers})

set(root ${PROJECT_SOURCE_DIR}/../..)
file(GLOB readers ${root}/src/io/*.cc ${root}/src/models/*.cc ${root}/src/models/architectures/*.cc)
# These need a device.
list(FILTER readers EXCLUDE REGEX "/(checkpoint|bitnet_layer|layer_reader|weights)\\.cc$")
include(${root}/cmake/architectures.cmake)
trine_list_architectures(${PROJECT_BINARY_DIR}/architectures.cc)
add_library(readers STATIC ${readers} ${PROJECT_BINARY_DIR}/architectures.cc one_thread.cc
  ${root}/src/core/tensor.cc ${root}/src/quant/fewest_scales.cc ${root}/src/quant/ggml_blocks.cc)
target_include_directories(readers PUBLIC ${root}/include ${root}/src)
target_link_libraries(readers PUBLIC nlohmann_json::nlohmann_json)

foreach(target config gguf safetensors)
  add_executable(fuzz_${target} ${target}.cc)
  target_link_libraries(fuzz_${target} PRIVATE readers)
endforeach()
