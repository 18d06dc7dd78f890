// The fusion decisions: which reductions and results share a kernel. The results of reductions are
// stored for later kernels. Elementwise values are recomputed in each kernel that needs them, but
// along a chain of reductions that would take quadratic time. So there, every few links, one is
// stored as a checkpoint.
//
// Axes of size 1 are ignored throughout. A kernel's domain is its iteration space, as a shape
// without such axes.
#pragma once

#include <vector>

#include "expr/graph.h"

namespace trine {

// A bit mask of a domain's axes. A node is evaluated over a span: its own axes map, in order, to
// the domain axes in the mask, and it is broadcast along the others.
using Span = unsigned;

// A fusion group: the reductions and the results that one kernel computes.
struct Group {
  struct Result {
    int index;
    Span span;
  };

  Span whole() const { return (1U << static_cast<unsigned>(domain.size())) - 1; }
  Span kept() const { return whole() & ~reduced; }

  Dims domain;
  Span reduced = 0;
  std::vector<int> reductions{};
  std::vector<Result> results{};
  std::vector<Result> checkpoints{};  // The index of each is its node.
};

struct Grouping {
  // The groups are in execution order.
  std::vector<Group> groups;
  // For each node that is a reduction over more than one element, or a checkpoint, the index of
  // the group that computes it. It is -1 for every other node.
  std::vector<int> owners;
};

// Marks the nodes that are stored as checkpoints.
std::vector<bool> find_checkpoints(const Graph& graph, const std::vector<NodeType>& types);

Grouping group_nodes(const Graph& graph, const std::vector<NodeType>& types);

// Given the span of a node that no group owns, returns the span of one of its inputs. That is
// smaller if the input is broadcast.
Span input_span(const Graph& graph, const std::vector<NodeType>& types, int node, Span span,
                int input);

}  // namespace trine
