nanobind_add_module(_inspect STABLE_ABI NB_SUPPRESS_WARNINGS NB_DOMAIN treefold module.cpp)
target_link_libraries(_inspect PRIVATE treefold_inspect)
install(TARGETS _inspect LIBRARY DESTINATION treefold)
