nanobind_add_module(_core STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS
  core.cpp
  forest.cpp
)
target_link_libraries(_core PRIVATE treefold_forest)
if(TARGET treefold_attention_cpu AND EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/attention.cpp)
target_sources(_core PRIVATE attention.cpp)
target_link_libraries(_core PRIVATE treefold_attention_cpu)
target_compile_definitions(_core PRIVATE HAVE_ATTENTION)
endif()
install(TARGETS _core LIBRARY DESTINATION treefold)
