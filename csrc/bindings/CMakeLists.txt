nanobind_add_module(_core STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS NB_DOMAIN treefold
  attention.cpp
  convolution.cpp
  core.cpp
  delta_rule.cpp
  forest.cpp
  head.cpp
  pieces.cpp
  rows.cpp
  split.cpp
  stretches.cpp
)
target_link_libraries(_core PRIVATE treefold_attention_cpu treefold_forest treefold_head_cpu
  treefold_convolution treefold_delta_rule_cpu treefold_recurrence)
install(TARGETS _core LIBRARY DESTINATION treefold)

add_subdirectory(inspect)
add_subdirectory(tune)
if(TARGET treefold_layout)
  add_subdirectory(layout)
endif()
