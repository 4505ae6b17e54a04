// A graph that is being rewritten.
//
// Nodes never change and tensors keep their values. The one edit is to give a tensor a new writer,
// which comes with a claim to prove; a node is in the graph for as long as something needs it.
#pragma once

#include <deque>
#include <exception>
#include <functional>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "layout/graph.h"
#include "layout/rewrite/cost.h"
#include "layout/rewrite/index_map.h"
#include "layout/rewrite/proof.h"
#include "layout/rewrite/rewrite.h"

namespace treefold::layout::rewrite {

// Ends an attempt that turns out to be impossible.
struct Abandoned : std::exception {};

template <class T>
T required(std::optional<T> value) {
  if (!value) throw Abandoned();
  return *std::move(value);
}

class Draft {
 public:
  Draft(const Graph& graph, Options options);

  [[nodiscard]] const Graph& graph() const { return graph_; }  // all but the nodes
  [[nodiscard]] const Options& options() const { return options_; }

  [[nodiscard]] bool is_movable(TensorId tensor) const;
  [[nodiscard]] Shape shape(TensorId tensor) const {
    return required(graph_.tensors[tensor].shape);
  }
  [[nodiscard]] ElementType type(TensorId tensor) const { return graph_.tensors[tensor].type; }
  [[nodiscard]] Known known(TensorId tensor) const { return known_[tensor]; }
  [[nodiscard]] NodeId writer(TensorId tensor) const { return links_[tensor].writer; }
  [[nodiscard]] bool is_written_by(TensorId tensor, const std::string& op) const;
  // A node that asks only for a tensor's shape is not among its readers.
  [[nodiscard]] const std::set<NodeId>& readers(TensorId tensor) const {
    return links_[tensor].readers;
  }
  [[nodiscard]] bool is_exposed(TensorId tensor) const { return links_[tensor].exposed; }
  [[nodiscard]] bool is_needed(TensorId tensor) const { return links_[tensor].uses > 0; }

  [[nodiscard]] const Node& node(NodeId id) const { return entries_[id].node; }
  [[nodiscard]] bool is_present(NodeId id) const { return entries_[id].needed_outputs > 0; }
  [[nodiscard]] bool is_new(NodeId id) const { return id >= originals_; }
  [[nodiscard]] bool is_view(NodeId id) const;
  [[nodiscard]] const std::vector<IndexMap>& maps(NodeId id) const;  // see copy_maps
  // The nodes that are present, each after those that it reads.
  [[nodiscard]] std::vector<NodeId> order() const;

  TensorId add(Tensor constant);
  TensorId add(const std::vector<int64_t>& integers);
  // Gives the node its one output. A Reshape, Expand or Tile needs no operand for its shape.
  TensorId add(Node node, ElementType type, Shape shape);
  TensorId reshape(TensorId tensor, const Shape& shape);

  // Claims that two tensors are equal as functions of the leaves, but for their shapes.
  void claim(TensorId before, TensorId after, std::vector<TensorId> leaves, bool swapped = false);
  // Makes `tensor` a view of `equal`, on the strength of claims made in the same attempt.
  void redefine(TensorId tensor, TensorId equal);
  void substitute(TensorId tensor, TensorId equal, std::vector<TensorId> leaves,
                  bool swapped = false);  // both of these

  // Keeps the edits that `change` makes if they are a gain. Attempts may nest; the outermost also
  // needs all claims proved, and a result that suits runtimes.
  bool attempt(const std::function<void()>& change);

  [[nodiscard]] int64_t proofs() const { return proofs_; }
  [[nodiscard]] int64_t failed_proofs() const { return failed_proofs_; }
  [[nodiscard]] const std::set<TensorId>& unproved() const { return unproved_; }

  // Whether one Gather may stand for several copies. Set last, for it hides what they did.
  bool fuses = false;

 private:
  struct Links {
    NodeId writer = kAbsent;
    std::set<NodeId> readers;
    int32_t uses = 0;
    bool exposed = false;  // needed even without readers, as an output is
  };
  struct Entry {
    Node node;
    std::vector<TensorId> reads;
    int32_t needed_outputs = 0;
    mutable std::optional<std::vector<IndexMap>> maps;
  };
  struct Edit {
    TensorId tensor;
    NodeId writer;  // before
  };

  NodeId enter(Node node);
  void expose(TensorId tensor);
  void expose_sources_of_symbols(const Graph& original);
  void count_use(NodeId id, int32_t change);
  void set_writer(TensorId tensor, NodeId id);
  [[nodiscard]] Expression expression(TensorId result, const std::vector<TensorId>& leaves) const;
  [[nodiscard]] std::set<TensorId> touched() const;
  [[nodiscard]] bool suits_runtimes() const;
  [[nodiscard]] bool unfuses_copies() const;
  bool prove_claims();

  Graph graph_;
  Options options_;
  std::deque<Entry> entries_;
  std::deque<Links> links_;
  std::vector<Known> known_;
  NodeId originals_;
  double spare_packing_;
  std::vector<NodeId> fusable_copies_;  // those of the model that are still present
  std::set<int32_t> fusable_;           // the origins of the operators that must stay so

  Cost change_;  // since the innermost attempt began
  std::vector<Edit> edits_;
  NodeId first_attempted_ = 0;  // the first node that the outermost attempt added
  std::vector<Claim> claims_;
  int32_t depth_ = 0;
  Prover prover_;
  int64_t proofs_ = 0;
  int64_t failed_proofs_ = 0;
  std::set<TensorId> unproved_;
};

// A vendor's operator stays even if nothing reads its outputs.
bool may_have_effects(const Node& node);

// Whether any node that takes this one's place has the symbolic sizes that it finds.
bool hands_on_sizes(const Node& node);

// Appends to `order` the nodes that `start` needs, and then `start`. `needs` lists a node's own.
void visit(NodeId start, const std::function<std::vector<NodeId>(NodeId)>& needs,
           std::set<NodeId>& seen, std::vector<NodeId>& order);

}  // namespace treefold::layout::rewrite
