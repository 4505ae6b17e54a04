#include "attention/cpu/tile.h"

#include <limits>

namespace treefold::cpu {

void compute_logits(const Matrix& logits, const Matrix& a, const Matrix& b,
                    const Attention& attention, const TileMath& math) {
  math.multiply(logits, a, b, attention.scale * kLog2E);
  if (attention.softcap > 0) math.softmax.cap(logits, attention.softcap * kLog2E);
}

void hide_unseen(const Matrix& logits, const Mask& mask, int32_t query_begin, int32_t key_begin) {
  const int32_t* first_key = &mask.first_key[query_begin];
  const int32_t* first_query = &mask.first_query[key_begin];
  const int32_t* end = &mask.end[key_begin];
  const auto hide = [=](int32_t query, int32_t key) {
    float& logit = logits.at(query, key);
    const bool seen =
        sees(query_begin + query, first_key[query], key_begin + key, first_query[key], end[key]);
    logit = seen ? logit : -std::numeric_limits<float>::infinity();
  };
  // The inner loop runs along memory, so that it vectorises.
  if (logits.column_stride == 1) {
    for (int32_t query = 0; query < logits.rows; ++query) {
      for (int32_t key = 0; key < logits.columns; ++key) hide(query, key);
    }
  } else {
    for (int32_t key = 0; key < logits.columns; ++key) {
      for (int32_t query = 0; query < logits.rows; ++query) hide(query, key);
    }
  }
}

}  // namespace treefold::cpu
