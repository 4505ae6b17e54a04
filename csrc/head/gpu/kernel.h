// The head on a GPU: one deterministic launch a pass, on the current device. Nothing here waits.
#pragma once

#include <cuda_runtime_api.h>

#include "head/head.h"

namespace treefold::gpu {

void head_forward(const head::Chunk& chunk, const head::Scores& scores, cudaStream_t stream);

// Throws std::invalid_argument unless the logits and their gradient lie a multiple of 16 bytes
// apart.
void head_backward(const head::Chunk& chunk, const head::Gradients& gradients, cudaStream_t stream);

}  // namespace treefold::gpu
