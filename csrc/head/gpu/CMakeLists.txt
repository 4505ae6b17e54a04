target_sources(_cuda PRIVATE ../../bindings/head_cuda.cpp)
treefold_add_kernels(treefold_head_gpu sm80 kernel.cu)
# Without denormals, exp2f is one instruction.
target_compile_options(treefold_head_gpu PRIVATE --ftz=true)
