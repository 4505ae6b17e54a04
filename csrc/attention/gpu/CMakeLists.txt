set(TREEFOLD_SM80_ARCHITECTURES "80-real;90" CACHE STRING
    "Where the mma.sync kernels run, as in CUDA_ARCHITECTURES. Newer cards compile the PTX.")
option(TREEFOLD_CHECK_KERNELS "Fail if ptxas makes a Hopper kernel slow" ON)

find_package(CUDAToolkit 12.5 REQUIRED)

nanobind_add_module(_cuda STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS NB_DOMAIN treefold
  ../../bindings/cuda.cpp family.cpp passes.cpp ../sm90/tensor_map.cpp)
target_link_libraries(_cuda PRIVATE treefold_forest CUDA::cudart_static)
set_target_properties(_cuda PROPERTIES CUDA_ARCHITECTURES OFF)
install(TARGETS _cuda LIBRARY DESTINATION treefold)

function(treefold_add_kernels family size architectures)
  set(target treefold_${family}_${size})
  add_library(${target} OBJECT ../${family}/kernels.cu)
  set_target_properties(${target} PROPERTIES CUDA_ARCHITECTURES "${architectures}"
                        CUDA_STANDARD 20 CUDA_VISIBILITY_PRESET hidden)
  target_compile_definitions(${target} PRIVATE TREEFOLD_HEAD_SIZE=${size})
  target_compile_options(${target} PRIVATE --expt-relaxed-constexpr -Xfatbin=-compress-all)
  if(family STREQUAL "sm90" AND TREEFOLD_CHECK_KERNELS)
    target_compile_options(${target} PRIVATE -Xptxas=--warn-on-spills)
    set_target_properties(${target} PROPERTIES CUDA_COMPILER_LAUNCHER
                          "sh;${PROJECT_SOURCE_DIR}/cmake/check_ptxas.sh")
  endif()
  target_sources(_cuda PRIVATE $<TARGET_OBJECTS:${target}>)
endfunction()

foreach(size 64 96 128 192 256)
  treefold_add_kernels(sm90 ${size} 90a-real)
endforeach()
foreach(size 64 128 192 256)
  treefold_add_kernels(sm80 ${size} "${TREEFOLD_SM80_ARCHITECTURES}")
endforeach()
