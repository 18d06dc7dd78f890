cmake_minimum_required(VERSION 3.25)
project(trine VERSION 0.1.0 LANGUAGES CXX)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

if(NOT DEFINED TRINE_CUDA)
  include(CheckLanguage)
  check_language(CUDA)
  if(CMAKE_CUDA_COMPILER)
    set(nvcc_found ON)
  endif()
endif()
option(TRINE_CUDA "Build the CUDA back end" ${nvcc_found})
option(TRINE_PYTHON "Build the Python module" OFF)
option(TRINE_TESTS "Build the C++ tests" OFF)
option(TRINE_WERROR "Treat warnings as errors" OFF)

include(cmake/dependencies.cmake)

add_library(trine_warnings INTERFACE)
target_compile_options(trine_warnings INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wshadow;$<$<BOOL:${TRINE_WERROR}>:-Werror>>"
  "$<$<COMPILE_LANGUAGE:CUDA>:-Xptxas=-warn-spills;$<$<BOOL:${TRINE_WERROR}>:-Werror=all-warnings>>")

add_subdirectory(src)
if(TRINE_PYTHON)
  add_subdirectory(python)
endif()
if(TRINE_TESTS)
  add_subdirectory(tests/cpp)
endif()
