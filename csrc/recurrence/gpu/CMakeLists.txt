target_sources(_cuda PRIVATE ../../bindings/delta_rule_cuda.cpp passes.cpp)

foreach(size 128 256)
  treefold_add_kernels(treefold_delta_sm80_${size} sm80 ../sm80/kernels.cu TREEFOLD_HEAD_SIZE=${size})
endforeach()
treefold_add_kernels(treefold_delta_sm90_128 sm90 ../sm90/kernels.cu TREEFOLD_HEAD_SIZE=128)
# The gradients of such wide keys take half of all registers, and a few others spill.
treefold_add_kernels(treefold_delta_sm90_256 sm90 ../sm90/kernels.cu MAY_SPILL TREEFOLD_HEAD_SIZE=256)
