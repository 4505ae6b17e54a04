#include "forest/table.h"

#include <stdexcept>
#include <vector>

namespace treefold {

void write_table(std::span<const RunShape> shapes, int32_t context, std::span<int32_t> table) {
  int32_t tokens = 0;
  for (size_t run = 0; run < shapes.size(); ++run) {
    table[table_size(run)] = shapes[run].parent;
    table[table_size(run) + 1] = shapes[run].length;
    tokens += shapes[run].length;
  }
  table[0] = tokens;
  table[1] = context;
}

Forest read_table(std::span<const int32_t> table) {
  if (table.empty() || table.size() % 2 != 0) {
    throw std::invalid_argument("forest: its table is cut short");
  }
  std::vector<RunShape> shapes(table.size() / 2 - 1);
  for (size_t run = 0; run < shapes.size(); ++run) {
    shapes[run] = {table[table_size(run)], table[table_size(run) + 1]};
  }
  Forest forest(shapes, table[1]);
  if (forest.tokens() != table[0]) {
    throw std::invalid_argument("forest: its runs do not add up to its tokens");
  }
  return forest;
}

}  // namespace treefold
