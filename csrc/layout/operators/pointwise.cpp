// Nests whose loops are the axes of one tensor. Any of their loops may run across the banks.
#include <string>

#include "layout/operators/builders.h"
#include "layout/spaces.h"

namespace treefold::layout::operators {
namespace {

using std::to_string;

// Output 0 from the same element of input 0.
Nest same_shape(const Operands& of) {
  require(of.input().size() == of.output().size());
  Nest nest = over(of.output());
  nest.loads = {{0, nest.stores[0].axes}};
  return nest;
}

void normalize(Nest& nest, int32_t axis, const std::string& first, const std::string& last) {
  nest.loops[axis].role = Role::kNormalized;
  nest.loads[0].axes[axis] = {axis, first, last};
}

void normalize(Nest& nest, int32_t begin, int32_t end) {
  for (int32_t axis = begin; axis < end; ++axis)
    normalize(nest, axis, "0", whole(nest.loops[axis].size).last);
}

// Every input after the first has one value a channel.
void load_by_channel(const Operands& of, Nest& nest, const Subscript& channel) {
  for (int32_t slot = 1; slot < of.inputs(); ++slot) {
    require(rank(of.input(slot)) == 1);
    nest.loads.push_back({slot, {channel}});
  }
}

bool may_broadcast(const Operands& of, int32_t slot) {
  const std::string& op = of.node.op;
  if (op == "PRelu" || op == "Clip") return slot > 0;
  return of.graph.opset >= 8 || (op != "Max" && op != "Mean" && op != "Min" && op != "Sum");
}

Nest reduce(const Operands& of, const std::vector<bool>& reduced) {
  Nest nest = over(of.input());
  nest.loads = {{0, nest.stores[0].axes}};
  std::vector<Subscript>& stored = nest.stores[0].axes;
  stored.clear();
  for (int32_t axis = 0; axis < rank(of.input()); ++axis) {
    if (reduced[axis]) nest.loops[axis].role = Role::kReduced;
    if (!reduced[axis])
      stored.push_back(along(axis));
    else if (of.number("keepdims", 1) != 0)
      stored.push_back(at("0"));
  }
  require(stored.size() == of.output().size());
  return nest;
}

}  // namespace

Nest elementwise(const Operands& of) {
  require(!of.node.attributes.contains("axis"));  // broadcasting before opset 7
  require(of.node.op != "PRelu" || of.graph.opset >= 7);
  Nest nest = over(of.output());
  for (int32_t slot = 0; slot < of.inputs(); ++slot) {
    if (!of.has(slot)) continue;
    require(may_broadcast(of, slot) || of.input(slot) == of.output());
    nest.loads.push_back({slot, broadcast(nest, rank(of.output()), of.input(slot))});
  }
  return nest;
}

Nest quantization(const Operands& of) {
  Nest nest = same_shape(of);
  const int64_t block = of.number("block_size", 0);
  for (int32_t slot = 1; slot < of.inputs(); ++slot) {
    if (!of.has(slot)) continue;
    if (product(of.input(slot)) == 1) {
      nest.loads.push_back(read_whole(of, slot));
      continue;
    }
    const int32_t axis = axis_of(of.number("axis", 1), rank(of.input()));
    Access load{slot, {along(axis)}};
    if (block > 0) {
      load.axes = nest.stores[0].axes;
      load.axes[axis] = at("floor(" + variable(axis) + "/" + to_string(block) + ")");
    }
    require(load.axes.size() == of.input(slot).size());
    nest.loads.push_back(load);
  }
  return nest;
}

Nest reduction(const Operands& of) {
  const std::vector<int64_t> axes = of.list("axes", 1);
  const bool all = axes.empty() && of.number("noop_with_empty_axes", 0) == 0;
  std::vector<bool> reduced(of.input().size(), all);
  for (const int64_t axis : axes) reduced[axis_of(axis, rank(of.input()))] = true;
  return reduce(of, reduced);
}

Nest arg_reduction(const Operands& of) {
  std::vector<bool> reduced(of.input().size());
  reduced[axis_of(of.number("axis", 0), rank(of.input()))] = true;
  return reduce(of, reduced);
}

Nest softmax(const Operands& of) {
  Nest nest = same_shape(of);
  const bool flattens = of.graph.opset < 13;  // then the axis and all after it count as one
  const int32_t axis = axis_of(of.number("axis", flattens ? 1 : -1), rank(of.input()));
  normalize(nest, axis, flattens ? rank(of.input()) : axis + 1);
  return nest;
}

Nest layer_norm(const Operands& of) {
  Nest nest = same_shape(of);
  const int32_t loops = rank(of.input());
  const int32_t first = axis_of(of.number("axis", -1), loops);
  normalize(nest, first, loops);
  for (int32_t slot = 1; slot < of.inputs(); ++slot)
    if (of.has(slot)) nest.loads.push_back({slot, broadcast(nest, loops, of.input(slot))});
  for (int32_t slot = 1; slot < of.outputs(); ++slot)
    if (of.gives(slot)) nest.stores.push_back({slot, broadcast(nest, loops, of.output(slot))});
  return nest;
}

Nest batch_norm(const Operands& of) {
  require(of.outputs() == 1 && of.number("training_mode", 0) == 0 && rank(of.input()) >= 2);
  require(of.graph.opset >= 7 || of.number("is_test", 0) != 0);
  Nest nest = same_shape(of);
  load_by_channel(of, nest, along(1));
  return nest;
}

Nest instance_norm(const Operands& of) {
  require(rank(of.input()) >= 2);
  Nest nest = same_shape(of);
  normalize(nest, 2, rank(of.input()));
  load_by_channel(of, nest, along(1));
  return nest;
}

Nest group_norm(const Operands& of) {
  const int64_t groups = of.number("num_groups", 0);
  require(rank(of.input()) >= 2 && groups > 0 && fixed(of.input()[1]) >= groups);
  Nest nest = same_shape(of);
  const int64_t width = fixed(of.input()[1]) / groups;
  const std::string group = "floor(i1/" + to_string(width) + ")";
  const std::string first = to_string(width) + "*" + group;
  normalize(nest, 1, first, first + " + " + to_string(width - 1));
  normalize(nest, 2, rank(of.input()));
  load_by_channel(of, nest, of.graph.opset < 21 ? at(group) : along(1));
  return nest;
}

Nest lp_norm(const Operands& of) {
  Nest nest = same_shape(of);
  const int32_t axis = axis_of(of.number("axis", -1), rank(of.input()));
  normalize(nest, axis, axis + 1);
  return nest;
}

Nest mean_variance_norm(const Operands& of) {
  require(of.graph.opset >= 9);
  Nest nest = same_shape(of);
  const auto axes = of.node.attribute("axes", std::vector<int64_t>{0, 2, 3});
  require(!axes.empty());
  for (const int64_t given : axes) {
    const int32_t axis = axis_of(given, rank(of.input()));
    normalize(nest, axis, axis + 1);
  }
  return nest;
}

Nest local_response_norm(const Operands& of) {
  const int64_t size = of.number("size", 0);
  require(rank(of.input()) >= 2 && size > 0);
  Nest nest = same_shape(of);
  normalize(nest, 1, "i1 - " + to_string((size - 1) / 2), "i1 + " + to_string(size / 2));
  return nest;
}

Nest lookup(const Operands& of) {
  const int32_t axis = axis_of(of.number("axis", 0), rank(of.input()));
  const int32_t inserted = rank(of.input(1));
  require(rank(of.output()) == rank(of.input()) + inserted - 1);
  Nest nest = over(of.output());
  nest.loads = {read_whole(of, 0), {1, {}}};
  for (int32_t k = 0; k < rank(of.input()); ++k)
    if (k != axis) nest.loads[0].axes[k] = along(k < axis ? k : k + inserted - 1);
  for (int32_t k = 0; k < inserted; ++k) nest.loads[1].axes.push_back(along(axis + k));
  return nest;
}

}  // namespace treefold::layout::operators
