cmake_minimum_required(VERSION 3.26)
project(treefold LANGUAGES CXX)

set(TREEFOLD_CUDA AUTO CACHE STRING "Build the GPU kernels: AUTO (if nvcc is found), ON or OFF")
set_property(CACHE TREEFOLD_CUDA PROPERTY STRINGS AUTO ON OFF)
option(TREEFOLD_PYTHON "Build the Python modules" ON)
option(TREEFOLD_TESTS "Build the C++ tests" OFF)
option(TREEFOLD_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

include_directories(csrc)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
  # It takes every "text" + std::string for an overlapping copy (GCC bug 105329).
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wno-restrict>")
endif()
if(TREEFOLD_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=address,undefined)
endif()

add_subdirectory(csrc/forest)
add_subdirectory(csrc/cpu)
add_subdirectory(csrc/attention/cpu)
add_subdirectory(csrc/head/cpu)
add_subdirectory(csrc/recurrence)
add_subdirectory(csrc/recurrence/cpu)
add_subdirectory(csrc/recurrence/convolution)
add_subdirectory(csrc/tune)

include(cmake/isl.cmake)
if(TARGET isl::isl)
  add_subdirectory(csrc/layout)
endif()

if(TREEFOLD_PYTHON)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module
               OPTIONAL_COMPONENTS Development.SABIModule)
  execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
  find_package(nanobind CONFIG REQUIRED)
  add_subdirectory(csrc/bindings)

  include(cmake/cuda.cmake)
  if(TREEFOLD_WITH_CUDA)
    enable_language(CUDA)
    add_subdirectory(csrc/gpu)
    add_subdirectory(csrc/attention/gpu)
    add_subdirectory(csrc/head/gpu)
    add_subdirectory(csrc/recurrence/gpu)
    add_subdirectory(csrc/recurrence/convolution/gpu)
  endif()
endif()

if(TREEFOLD_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()

include(cmake/unify.cmake)
treefold_unify(treefold_forest treefold_layout treefold_layout_rewrite treefold_tune _core _tune
               treefold_tests layout_tests tune_tests)

# The tools wait for isl and for other programs, so optimising them further only slows the build.
foreach(target treefold_layout treefold_layout_rewrite treefold_tune)
  if(TARGET ${target})
    target_compile_options(${target} PRIVATE $<$<CONFIG:Release>:-O1>)
  endif()
endforeach()
