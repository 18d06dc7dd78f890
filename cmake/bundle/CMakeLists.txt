# Builds the Python module of a bundle for the host's own Python, around the prebuilt library.
cmake_minimum_required(VERSION 3.25)
project(trine_bundle LANGUAGES CXX)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_SOURCE_DIR}/python/trine)

find_package(Threads REQUIRED)
file(GLOB highway lib/libhwy*)
add_library(trine_warnings INTERFACE)
add_library(trine_static INTERFACE)
target_include_directories(trine_static INTERFACE include)
target_link_libraries(trine_static INTERFACE ${PROJECT_SOURCE_DIR}/lib/libtrine.a ${highway}
  ${PROJECT_SOURCE_DIR}/lib/libcudart_static.a Threads::Threads ${CMAKE_DL_LIBS} rt)
add_subdirectory(python)
