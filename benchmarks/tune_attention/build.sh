# build.sh -DNAME=VALUE...: builds ./attention, from the repository's root. A spill is a failure.
set -e
sh cmake/check_ptxas.sh nvcc -std=c++20 -O3 -gencode=arch=compute_90a,code=sm_90a -lineinfo \
  --expt-relaxed-constexpr -Xptxas=-v,--warn-on-spills -Icsrc "$@" \
  -c benchmarks/tune_attention/main.cu -o main.o
# As one file, the host code compiles in a third of the time.
cat csrc/forest/forest.cpp csrc/forest/mask.cpp csrc/forest/*_plan.cpp \
  csrc/attention/gpu/passes.cpp csrc/*/sm90/tensor_map.cpp > host.cpp
nvcc -std=c++20 -arch=sm_90 --no-device-link -Icsrc main.o host.cpp -o attention
