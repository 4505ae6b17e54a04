# The module _cuda. Each operator's folder adds its own sources and kernels to it.
set(architectures 80-real 90)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
  list(APPEND architectures 100-real 120-real)  # the two kinds of Blackwell
endif()
set(TREEFOLD_SM80_ARCHITECTURES "${architectures}" CACHE STRING
    "Where the mma.sync kernels run, as in CUDA_ARCHITECTURES. Newer cards compile the PTX.")
option(TREEFOLD_CHECK_KERNELS "Fail if ptxas makes a Hopper kernel slow" ON)

find_package(CUDAToolkit 12.5 REQUIRED)

nanobind_add_module(_cuda STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS NB_DOMAIN treefold
  ../bindings/cuda.cpp sm90/tensor_map.cpp)
target_link_libraries(_cuda PRIVATE treefold_forest treefold_recurrence CUDA::cudart_static)
set_target_properties(_cuda PROPERTIES CUDA_ARCHITECTURES OFF)
list(JOIN TREEFOLD_SM80_ARCHITECTURES " " architectures)  # for `treefold --version`
target_compile_definitions(_cuda PRIVATE TREEFOLD_ARCHITECTURES="${architectures} 90a-real")
install(TARGETS _cuda LIBRARY DESTINATION treefold)

# treefold_add_kernels(TARGET FAMILY SOURCE [MAY_SPILL] [DEFINITION...]), where FAMILY is sm80 or sm90.
function(treefold_add_kernels target family source)
  cmake_parse_arguments(arg MAY_SPILL "" "" ${ARGN})
  add_library(${target} OBJECT ${source})
  set_target_properties(${target} PROPERTIES CUDA_STANDARD 20 CUDA_VISIBILITY_PRESET hidden
                        CUDA_ARCHITECTURES "${TREEFOLD_SM80_ARCHITECTURES}")
  target_compile_definitions(${target} PRIVATE ${arg_UNPARSED_ARGUMENTS})
  target_compile_options(${target} PRIVATE --expt-relaxed-constexpr -Xfatbin=-compress-all)
  if(family STREQUAL "sm90")
    set_target_properties(${target} PROPERTIES CUDA_ARCHITECTURES 90a-real)
    if(TREEFOLD_CHECK_KERNELS)
      target_compile_options(${target} PRIVATE $<$<NOT:$<BOOL:${arg_MAY_SPILL}>>:-Xptxas=--warn-on-spills>)
      set_target_properties(${target} PROPERTIES CUDA_COMPILER_LAUNCHER
                            "sh;${PROJECT_SOURCE_DIR}/cmake/check_ptxas.sh")
    endif()
  endif()
  target_sources(_cuda PRIVATE $<TARGET_OBJECTS:${target}>)
endfunction()
