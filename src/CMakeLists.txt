file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
# The GPU's plans are host code. Every build has them, so that they are tested without a GPU.
file(GLOB cuda_plans CONFIGURE_DEPENDS cuda/*/plan.cc cuda/*/layout.cc cuda/expr/codegen.cc)
file(GLOB_RECURSE cuda_host_sources cuda/*.cc)
list(REMOVE_ITEM sources ${cuda_host_sources})
include(${PROJECT_SOURCE_DIR}/cmake/architectures.cmake)
set(architectures ${CMAKE_CURRENT_BINARY_DIR}/architectures.cc)
trine_list_architectures(${architectures})
add_library(trine_static STATIC ${sources} ${cuda_plans} ${architectures})
target_compile_features(trine_static PUBLIC cxx_std_20)
target_include_directories(trine_static PUBLIC ${PROJECT_SOURCE_DIR}/include PRIVATE .)
target_link_libraries(trine_static PRIVATE
  trine_warnings Threads::Threads ${CMAKE_DL_LIBS} hwy::hwy nlohmann_json::nlohmann_json)
set_target_properties(trine_static PROPERTIES OUTPUT_NAME trine
  CXX_VISIBILITY_PRESET hidden CUDA_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)

set_source_files_properties(c_api/context.cc PROPERTIES
  COMPILE_DEFINITIONS "TRINE_VERSION=\"${PROJECT_VERSION}\"")
# The flag only enables `#pragma omp simd`, and links nothing.
set_source_files_properties(cpu/isa/int8_portable.cc PROPERTIES COMPILE_OPTIONS -fopenmp-simd)

# Only explicit multiply-adds may fuse, or a row's bits would depend on how its loop was unrolled.
target_compile_options(trine_static PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off>)
# The targets of cpu/isa/target.h, and no others.
target_compile_definitions(trine_static PRIVATE
  $<$<COMPILE_LANGUAGE:CXX>:HWY_COMPILE_ALL_ATTAINABLE>
  "$<$<COMPILE_LANGUAGE:CXX>:HWY_DISABLED_TARGETS=~(HWY_SCALAR|HWY_EMU128|HWY_SSE4|HWY_AVX2|HWY_AVX3|HWY_NEON)>")

if(TRINE_CUDA)
  file(GLOB cuda_sources CONFIGURE_DEPENDS cuda/backend.cc cuda/expr/program.cc
    cuda/step/compiler.cc cuda/runtime/*.cc cuda/*/*.cu)
  target_sources(trine_static PRIVATE ${cuda_sources})
  target_link_libraries(trine_static PRIVATE CUDA::cudart_static)
  target_compile_options(trine_static PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:-Xfatbin=-compress-all>)
else()
  target_sources(trine_static PRIVATE cuda/stubs.cc)
endif()

# The public library: the same objects, with only the public API exported.
add_library(trine SHARED $<TARGET_OBJECTS:trine_static>)
add_library(trine::trine ALIAS trine)
target_link_libraries(trine PRIVATE trine_static)
target_include_directories(trine INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
# CMake refuses a C++ feature in a project that has only C.
target_compile_features(trine INTERFACE $<$<BOOL:$<CXX_COMPILER_ID>>:cxx_std_20>)
set(exports ${CMAKE_CURRENT_BINARY_DIR}/exports.map)
configure_file(${PROJECT_SOURCE_DIR}/cmake/exports.map.in ${exports} @ONLY)
# nodelete: the pool's waiting threads would crash if dlclose unloaded their code.
target_link_options(trine PRIVATE "LINKER:--version-script=${exports}" LINKER:-z,nodelete)
set_target_properties(trine PROPERTIES LINKER_LANGUAGE CXX LINK_DEPENDS ${exports}
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
