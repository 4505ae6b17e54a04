add_library(treefold_attention_cpu STATIC
  backward.cpp forward.cpp instruction_set.cpp tile.cpp)
find_package(Threads REQUIRED)
target_link_libraries(treefold_attention_cpu PUBLIC treefold_forest PRIVATE Threads::Threads)

# Compiles tile_math.cpp once more, with the given flags, to define the table k<name>Math.
function(treefold_add_tile_math name)
  string(TOLOWER treefold_tile_math_${name} target)
  add_library(${target} OBJECT tile_math.cpp)
  target_link_libraries(${target} PRIVATE treefold_forest)
  target_compile_definitions(${target} PRIVATE TREEFOLD_TILE_MATH=k${name}Math)
  target_compile_options(${target} PRIVATE -ffp-contract=fast ${ARGN})
  target_sources(treefold_attention_cpu PRIVATE $<TARGET_OBJECTS:${target}>)
endfunction()

treefold_add_tile_math(Baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  treefold_add_tile_math(Avx2 -mavx2 -mfma)
  treefold_add_tile_math(Avx512 -mavx512f -mfma)
endif()
