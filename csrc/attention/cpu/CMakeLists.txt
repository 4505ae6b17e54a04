add_library(treefold_attention_cpu STATIC
  backward.cpp forward.cpp instruction_set.cpp tile.cpp)
find_package(Threads REQUIRED)
target_link_libraries(treefold_attention_cpu PUBLIC treefold_forest PRIVATE Threads::Threads)

# Compiles tile_math.cpp once more, with the given flags, to define the table `name`.
function(treefold_add_tile_math name)
  add_library(treefold_${name} OBJECT tile_math.cpp)
  target_link_libraries(treefold_${name} PRIVATE treefold_forest)
  target_compile_definitions(treefold_${name} PRIVATE TREEFOLD_TILE_MATH=${name})
  target_compile_options(treefold_${name} PRIVATE -ffp-contract=fast ${ARGN})
  target_sources(treefold_attention_cpu PRIVATE $<TARGET_OBJECTS:treefold_${name}>)
endfunction()

treefold_add_tile_math(kBaselineMath)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  treefold_add_tile_math(kAvx2Math -mavx2 -mfma)
  treefold_add_tile_math(kAvx512Math -mavx512f -mfma)
endif()
