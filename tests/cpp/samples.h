// Forests, windows and tile shapes to test on. All are the same on every run.
#pragma once

#include <cstdint>
#include <ostream>
#include <random>
#include <string>
#include <vector>

#include "forest/forest.h"
#include "forest/forward_plan.h"

namespace treefold::test {

using Shapes = std::vector<RunShape>;

class Random {
 public:
  explicit Random(uint32_t seed) : bits_(seed) {}

  // Both ends included. The standard's distributions differ between libraries.
  int32_t between(int32_t low, int32_t high) {
    return low + static_cast<int32_t>(bits_() % (high - low + 1));
  }

 private:
  std::mt19937 bits_;
};

struct Sample {
  Shapes shapes;
  int32_t context;
  int32_t window;
  std::vector<TileShape> tiles;
  // NOLINTNEXTLINE(readability-redundant-member-init): GCC then lets a sample leave it out
  std::vector<TwoWaySpan> two_way = {};
};

std::ostream& operator<<(std::ostream& stream, const Sample& sample);

struct Family {
  std::string name;
  std::vector<Sample> (*samples)();

  friend std::ostream& operator<<(std::ostream& stream, const Family& family) {
    return stream << family.name;
  }
};

// Every small forest; edge cases; random forests.
std::vector<Family> families();

// `depth` runs of `length` tokens, each the child of the one before.
Shapes chain(int32_t depth, int32_t length);

// A chain with a leaf on every run, laid out before or after the rest of the chain.
Shapes comb(int32_t depth, int32_t length, bool leaves_first);

}  // namespace treefold::test
