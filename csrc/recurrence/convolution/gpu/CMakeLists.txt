target_sources(_cuda PRIVATE ../../../bindings/convolution_cuda.cpp)
target_link_libraries(_cuda PRIVATE treefold_convolution)
treefold_add_kernels(treefold_convolution_gpu sm80 passes.cu)
# Without denormals, the sigmoid is four instructions.
target_compile_options(treefold_convolution_gpu PRIVATE --ftz=true)
