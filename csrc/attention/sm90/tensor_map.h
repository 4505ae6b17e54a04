// Describes attention's tensors to the copy engine (TMA).
#pragma once

#include "attention/gpu/kernel.h"
#include "gpu/sm90/tensor_map.h"

namespace treefold::sm90 {

// One panel of `tile_rows` rows of bundled heads. What lies past a tensor's last token or column is
// never read and arrives as zeros, which is all the padding that any head size needs.
CUtensorMap map_queries(const Tensor& tensor, const gpu::Rows& rows, int heads, int size,
                        int tile_rows);

struct KeyValueMaps {
  CUtensorMap k, v, context_k, context_v;
};

KeyValueMaps map_keys(const Attention& attention, const gpu::Rows& rows, int tile_keys);

}  // namespace treefold::sm90
