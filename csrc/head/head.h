// What every back end of the head takes: one chunk of logits, a row for each hidden state. With
//
//   z = cap * tanh(scale * logits / cap) / temperature   and   p = softmax(z),
//
// a target's log-prob is log p[id], and its entropy is -sum(p log p). Callers check everything.
#pragma once

#include <cstdint>

#include "tensor.h"

namespace treefold::head {

// What the backward pass needs to know of a row.
struct Distribution {
  float max;      // the largest value; see Row::value
  float log_sum;  // log2 of the softmax's denominator, with `max` taken out
  float entropy;
};

struct Chunk {
  DType dtype;
  int32_t rows;
  int32_t vocabulary;
  int64_t stride;  // between rows of the logits, and of their gradient; in elements
  const void* logits;
  float scale;                  // positive
  float cap;                    // 0 for none
  const float* temperature;     // [rows]
  const int64_t* first_target;  // [rows + 1]: row r scores the targets up to first_target[r + 1]
  const int64_t* ids;           // [targets], ascending within a row
  Distribution* distributions;  // [rows]; written forward, read backward
  float* target_values;         // [targets]; likewise
};

// Two numbers for each target.
struct Scores {
  float* logprobs;
  float* entropy;
};

struct Gradients {
  Scores scores;  // read
  void* logits;   // written; may be the chunk's own logits
};

}  // namespace treefold::head
