add_library(treefold_head_gpu OBJECT kernel.cu)
set_target_properties(treefold_head_gpu PROPERTIES CUDA_STANDARD 20 CUDA_VISIBILITY_PRESET hidden
                      CUDA_ARCHITECTURES "${TREEFOLD_SM80_ARCHITECTURES}")
# Without denormals, exp2f is one instruction.
target_compile_options(treefold_head_gpu PRIVATE --ftz=true -Xfatbin=-compress-all)
target_sources(_cuda PRIVATE ../../bindings/head_cuda.cpp $<TARGET_OBJECTS:treefold_head_gpu>)
