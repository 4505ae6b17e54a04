// What a change to a graph costs or saves.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "layout/graph.h"
#include "layout/rewrite/rewrite.h"

namespace treefold::layout::rewrite {

// When a tensor's value is known.
enum class Known : uint8_t {
  kStored,    // a constant, or a copy of one, which is made once when the model is written
  kByShapes,  // computed, from constants and sizes
  kAtRunTime,
};

Known known_after(const Node& node, const std::vector<Known>& known);

Size multiply_adds(const Graph& graph, const Node& node);

// Runtimes pack a MatMul's weight ahead of time only if it is one matrix. These are the elements
// that a node must pack on each run, and as many as would slow the graph by about 1%.
double packed_each_run(const Graph& graph, const Node& node, const std::vector<Known>& known);
double affordable_packing(const Graph& graph, const std::vector<int64_t>& symbols);

// How many plain copies of as many bytes take as long as this copy, whose input has this shape.
// Runtimes move whole blocks quickly, and transpose matrices in tiles; the rest goes one by one.
double slowness(const Node& copy, const Shape& input);

// A sum of sizes, as a polynomial in (symbol - 1). If no coefficient is positive then the sum is
// not, for any sizes from 1 up.
class Sum {
 public:
  void add(const Size& size, double weight);
  void add(const Sum& other);
  [[nodiscard]] bool may_be_positive() const;
  [[nodiscard]] bool may_be_negative() const;

 private:
  std::map<std::vector<Symbol>, double> terms_;
};

struct Cost {
  std::map<std::string, int64_t> breaches;  // of each operator to avoid; "" for too high a rank
  int64_t copies = 0;
  Sum copied;   // bytes
  Sum effort;   // the same, each times its slowness
  Sum written;  // bytes, by all operators
  Sum products;
  double packed = 0;  // elements, on each run

  // `sign` is 1 for a node that comes and -1 for one that goes.
  void add(const Graph& graph, const Node& node, Known known, const Options& options, int64_t sign);
  void add(const Cost& other);
  [[nodiscard]] bool mends_breach() const;
  [[nodiscard]] bool is_gain() const;
};

// A view is no breach: those of too high a rank go once their neighbours have.
bool is_breach(const Graph& graph, const Node& node, const Options& options);

// At these values of the symbols. Those past the end are 1.
int64_t value_of(const Size& size, const std::vector<int64_t>& symbols);

// A size as one number by which to choose between rewrites.
double typical(const Size& size);

}  // namespace treefold::layout::rewrite
