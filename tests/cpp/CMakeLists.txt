find_package(GTest CONFIG)
if(NOT GTest_FOUND)
  message(FATAL_ERROR "The C++ tests need GoogleTest. On Debian: apt-get install libgtest-dev")
endif()

add_executable(treefold_tests
  backward_plan_test.cpp
  cpu_attention_test.cpp
  cpu_delta_rule_test.cpp
  cpu_head_test.cpp
  delta_plan_test.cpp
  forest_test.cpp
  forward_plan_test.cpp
  inspect_test.cpp
  mask_test.cpp
  oracle.cpp
  pack_test.cpp
  pieces_test.cpp
  samples.cpp
  split_test.cpp
  stretches_test.cpp
)
target_link_libraries(treefold_tests PRIVATE
  treefold_attention_cpu treefold_delta_rule_cpu treefold_forest treefold_head_cpu
  treefold_inspect GTest::gtest_main)

include(GoogleTest)
gtest_discover_tests(treefold_tests DISCOVERY_TIMEOUT 60)

add_subdirectory(tune)
if(TARGET treefold_layout)
  add_subdirectory(layout)
endif()
