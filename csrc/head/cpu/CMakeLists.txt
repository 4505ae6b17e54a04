add_library(treefold_head_cpu STATIC kernel.cpp)
find_package(Threads REQUIRED)
target_link_libraries(treefold_head_cpu PUBLIC treefold_attention_cpu PRIVATE Threads::Threads)

# Compiles row_passes.cpp for each instruction set that attention has, with the same flags.
foreach(name Baseline Avx2 Avx512)
  string(TOLOWER ${name} set)
  if(TARGET treefold_tile_math_${set})
    set(target treefold_row_passes_${set})
    add_library(${target} OBJECT row_passes.cpp)
    target_compile_definitions(${target} PRIVATE TREEFOLD_ROW_PASSES=k${name}Passes)
    target_compile_options(${target} PRIVATE
                           $<TARGET_PROPERTY:treefold_tile_math_${set},COMPILE_OPTIONS>)
    target_sources(treefold_head_cpu PRIVATE $<TARGET_OBJECTS:${target}>)
  endif()
endforeach()
