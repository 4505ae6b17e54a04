# build.sh -DNAME=VALUE...: builds ./delta, from the repository's root. A spill is a failure.
set -e
sh cmake/check_ptxas.sh nvcc -std=c++20 -O3 -gencode=arch=compute_90a,code=sm_90a -lineinfo \
  --expt-relaxed-constexpr -Xptxas=-v,--warn-on-spills -Icsrc "$@" \
  -c benchmarks/tune_delta_rule/main.cu -o main.o
cat csrc/forest/forest.cpp csrc/recurrence/stretches.cpp csrc/recurrence/gpu/*.cpp \
  csrc/gpu/sm90/tensor_map.cpp > host.cpp
nvcc -std=c++20 -arch=sm_90 --no-device-link -Icsrc main.o host.cpp -o delta
