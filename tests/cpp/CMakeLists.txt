file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
add_executable(trine_tests ${sources})
target_include_directories(trine_tests PRIVATE . ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(trine_tests PRIVATE trine_static trine_warnings GTest::gtest_main)
# -O1 builds quickly and still runs the float64 references fast enough. The int8 oracle rounds each
# f32 product, so none may fuse.
target_compile_options(trine_tests PRIVATE -O1 -ffp-contract=off)
set_source_files_properties(harness/golden.cc PROPERTIES
  COMPILE_DEFINITIONS "TRINE_TEST_DATA=\"${PROJECT_SOURCE_DIR}/tests/data\"")
# Billions of products go through this one.
set_source_files_properties(harness/attention_reference.cc PROPERTIES COMPILE_OPTIONS -O3)
add_test(NAME trine_tests COMMAND trine_tests --gtest_brief=1)
