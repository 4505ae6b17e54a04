#include "attention/sm90/tensor_map.h"

namespace treefold::sm90 {
namespace {

struct Extent {
  int size, heads, tokens;
};

CUtensorMap encode(const Tensor& tensor, Extent whole, int tile_heads, int tile_tokens) {
  return map_panels(tensor.data, whole.size,
                    {{whole.heads, tensor.head_stride, tile_heads},
                     {whole.tokens, tensor.token_stride, tile_tokens}});
}

}  // namespace

CUtensorMap map_queries(const Tensor& tensor, const gpu::Rows& rows, int heads, int size,
                        int tile_rows) {
  return encode(tensor, {size, heads, rows.queries()}, rows.bundle(), rows.token(tile_rows));
}

KeyValueMaps map_keys(const Attention& attention, const gpu::Rows& rows, int tile_keys) {
  const auto map = [&](const Tensor& tensor, int size, int tokens) {
    return encode(tensor, {size, attention.heads.keys, tokens}, 1, tile_keys);
  };
  return {map(attention.kv.k, attention.heads.key_size, rows.queries()),
          map(attention.kv.v, attention.heads.value_size, rows.queries()),
          map(attention.kv.context_k, attention.heads.key_size, rows.context),
          map(attention.kv.context_v, attention.heads.value_size, rows.context)};
}

}  // namespace treefold::sm90
