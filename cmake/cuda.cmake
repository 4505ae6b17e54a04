# Sets TREEFOLD_WITH_CUDA from the option TREEFOLD_CUDA and from whether nvcc is found.
set(TREEFOLD_WITH_CUDA OFF)
if(NOT TREEFOLD_CUDA MATCHES "^(AUTO|ON|OFF)$")
  message(FATAL_ERROR "TREEFOLD_CUDA must be AUTO, ON or OFF, not '${TREEFOLD_CUDA}'")
elseif(TREEFOLD_CUDA STREQUAL "OFF")
  message(STATUS "treefold: building for the CPU only (TREEFOLD_CUDA=OFF)")
  return()
endif()

find_program(CMAKE_CUDA_COMPILER NAMES $ENV{CUDACXX} nvcc HINTS ENV CUDA_HOME PATH_SUFFIXES bin)
if(CMAKE_CUDA_COMPILER)
  set(TREEFOLD_WITH_CUDA ON)
  return()
endif()

set(advice "For the GPU kernels, put nvcc on PATH or set CUDA_HOME, and install again.")
if(TREEFOLD_CUDA STREQUAL "ON")
  message(FATAL_ERROR "TREEFOLD_CUDA is ON, but nvcc was not found. ${advice}")
endif()
set(notice "treefold: nvcc was not found, so this build is CPU-only. ${advice}")
message(WARNING "${notice}")
# pip and uv hide the output of a build that succeeds, so tell the terminal too, if there is one.
execute_process(COMMAND ${CMAKE_COMMAND} -E echo "\n${notice}" OUTPUT_FILE /dev/tty ERROR_QUIET)
