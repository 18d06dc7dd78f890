#include "expr/grouping.h"

#include <algorithm>
#include <numeric>
#include <set>
#include <span>
#include <utility>

namespace trine {
namespace {

// Each reduction holds registers and shared memory for the whole kernel, so their number is
// limited.
constexpr size_t kMaxGroupReductions = 32;
// A value becomes a checkpoint when recomputing it would cross this many reductions. Softmax and
// the norms, and their gradients, stay below that. A reduction along other axes than the one before
// it counts for more, since it starts a new kernel.
constexpr int kCheckpointLinks = 8;
constexpr int kTurningLinks = 3;

// Makes an empty group whose domain is `shape`, with the axes in the mask `reduced_axes` reduced.
Group group_over(const Dims& shape, unsigned reduced_axes) {
  Group group;
  for (int axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 1) continue;
    group.reduced |= (reduced_axes >> axis & 1U) << group.domain.size();
    group.domain.push_back(shape[axis]);
  }
  return group;
}

Tensor part_of(const Dims& domain, Span span) {
  Dims sizes;
  for (int axis = 0; axis < domain.size(); ++axis) {
    if ((span >> axis & 1U) != 0) sizes.push_back(domain[axis]);
  }
  return {nullptr, DType::kF32, sizes};
}

// Whether the kernel may make several passes over each row. Such a row cannot be split among
// threads or thread blocks, so the rows must be short, or many enough to fill the device.
bool affords_more_passes(const Group& group) {
  const int64_t rows = part_of(group.domain, group.kept()).elements();
  const int64_t length = part_of(group.domain, group.reduced).elements();
  const bool along_last_axis = group.reduced > group.kept();
  return along_last_axis ? length <= 1 << 18 || rows >= 128 : length <= 4096 || rows >= 4096;
}

// Marks the nodes whose values the results need. The rest are used only for their shapes.
std::vector<bool> evaluated_nodes(const Graph& graph) {
  std::vector<bool> needed(graph.nodes.size());
  for (const int node : graph.results) needed[node] = true;
  for (auto node = static_cast<int>(needed.size()) - 1; node >= 0; --node) {
    const auto& [operation, inputs] = graph.nodes[node];
    for (int i = 0; needed[node] && i < arity_of(operation.op); ++i) needed[inputs[i]] = true;
  }
  return needed;
}

class Grouper {
 public:
  Grouper(const Graph& graph, const std::vector<NodeType>& types) : graph_(graph), types_(types) {
    grouping_.owners.assign(types.size(), -1);
  }

  Grouping run() && {
    const std::vector<bool> evaluated = evaluated_nodes(graph_);
    const std::vector<bool> checkpoints = find_checkpoints(graph_, types_);
    for (int node = 0; node < std::ssize(types_); ++node) {
      if (checkpoints[node]) grouping_.owners[node] = place(node, &Group::checkpoints, node);
      if (evaluated[node] && is_reduction(graph_.nodes[node].operation.op)) place_reduction(node);
    }
    // Larger results are placed first, because a smaller one that is written in place may overwrite
    // an argument that they broadcast.
    std::vector<int> order(graph_.results.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, std::greater(), [&](int index) {
      return Tensor(nullptr, DType::kF32, types_[graph_.results[index]].shape).elements();
    });
    for (const int index : order) place(graph_.results[index], &Group::results, index);
    return std::move(grouping_);
  }

 private:
  void place_reduction(int node) {
    const int input = graph_.nodes[node].inputs[0];
    const Group wanted = group_over(types_[input].shape, types_[node].reduced_axes);
    if (wanted.reduced == 0) return;
    auto& groups = grouping_.groups;
    auto id = static_cast<int>(groups.size()) - 1;
    for (; id >= 0; --id) {
      if (groups[id].domain == wanted.domain && groups[id].reduced == wanted.reduced &&
          groups[id].reductions.size() < kMaxGroupReductions && fits(input, wanted.whole(), id)) {
        break;
      }
    }
    if (id < 0) {
      id = static_cast<int>(groups.size());
      groups.push_back(wanted);
    }
    groups[id].reductions.push_back(node);
    grouping_.owners[node] = id;
  }

  // Adds a value that must be stored to a list of some group, and returns that group's index.
  int place(int node, std::vector<Group::Result> Group::* list, int index) {
    Group wanted = group_over(types_[node].shape, 0);
    for (auto id = static_cast<int>(grouping_.groups.size()) - 1; id >= 0; --id) {
      Group& group = grouping_.groups[id];
      for (const Span span : {group.whole(), group.kept()}) {
        if (part_of(group.domain, span).shape() == wanted.domain && fits(node, span, id)) {
          (group.*list).push_back({index, span});
          return id;
        }
      }
    }
    (wanted.*list).push_back({index, wanted.whole()});
    grouping_.groups.push_back(std::move(wanted));
    return static_cast<int>(grouping_.groups.size()) - 1;
  }

  // Whether group `id` can evaluate the node. Each reduction that the node depends on must come
  // from an earlier group, or from this one with one value for each of its rows. Each
  // checkpoint must come from an earlier group.
  bool fits(int root, Span root_span, int id) const {
    const Group& group = grouping_.groups[id];
    const bool may_use_own = root_span == group.kept() || affords_more_passes(group);
    std::set<std::pair<int, Span>> seen;
    std::vector<std::pair<int, Span>> pending{{root, root_span}};
    while (!pending.empty()) {
      const auto [node, span] = pending.back();
      pending.pop_back();
      if (!seen.emplace(node, span).second) continue;
      if (const int owner = grouping_.owners[node]; owner >= 0) {
        const bool is_at_hand =
            may_use_own && span == group.kept() && is_reduction(graph_.nodes[node].operation.op);
        if (owner > id || (owner == id && !is_at_hand)) return false;
        continue;
      }
      const auto& [operation, inputs] = graph_.nodes[node];
      for (int i = 0; i < arity_of(operation.op); ++i) {
        pending.emplace_back(inputs[i], input_span(graph_, types_, node, span, i));
      }
    }
    return true;
  }

  const Graph& graph_;
  const std::vector<NodeType>& types_;
  Grouping grouping_;
};

}  // namespace

Span input_span(const Graph& graph, const std::vector<NodeType>& types, int node, Span span,
                int input) {
  const auto& [operation, inputs] = graph.nodes[node];
  // A reduction that no group owns only drops axes of size 1, and an unsqueeze only adds them.
  if (is_reduction(operation.op) || operation.shaping == Shaping::kUnsqueeze) return span;
  const Dims& shape = types[node].shape;
  const Dims& input_shape = types[inputs[input]].shape;
  Span result = 0;
  for (int axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 1) continue;
    const Span lowest = span & (0 - span);
    span ^= lowest;
    const int input_axis = axis - (shape.size() - input_shape.size());
    if (input_axis >= 0 && input_shape[input_axis] != 1) result |= lowest;
  }
  return result;
}

std::vector<bool> find_checkpoints(const Graph& graph, const std::vector<NodeType>& types) {
  const auto count = static_cast<int>(types.size());
  const std::vector<bool> evaluated = evaluated_nodes(graph);
  const auto inputs_of = [&](int node) {
    const Graph::Node& one = graph.nodes[node];
    return std::span(one.inputs.data(), evaluated[node] ? arity_of(one.operation.op) : 0);
  };
  // The axes along which a node combines several elements, if any.
  const auto direction_of = [&](int node) {
    if (!evaluated[node] || !is_reduction(graph.nodes[node].operation.op)) return Span{0};
    return group_over(types[inputs_of(node)[0]].shape, types[node].reduced_axes).reduced;
  };
  std::vector<bool> feeds_reduction(count);
  for (int node = count - 1; node >= 0; --node) {
    if (!feeds_reduction[node] && direction_of(node) == 0) continue;
    for (const int input : inputs_of(node)) feeds_reduction[input] = true;
  }

  struct Depth {
    int level = 0;       // The most reductions on any path to the node.
    Span direction = 0;  // That of the last reduction on this path,
    int weight = 0;      // and the links that it counts for.
    int links = -1;      // On the longest path that recomputes the node, or -1 if it is stored.
  };
  std::vector<Depth> depths(count);
  std::vector<bool> checkpoints(count);
  for (int node = 0; node < count; ++node) {
    const std::span inputs = inputs_of(node);
    if (inputs.empty()) continue;
    Depth& depth = depths[node];
    depth = depths[*std::ranges::max_element(inputs, {}, [&](int id) { return depths[id].level; })];
    if (const Span direction = direction_of(node); direction != 0) {
      const bool turns = depth.level > 0 && direction != depth.direction;
      depth = {depth.level + 1, direction, turns ? kTurningLinks : 1};
      continue;
    }
    depth.links = 0;
    for (const int input : inputs) {
      const int added = depth.level > depths[input].level ? depth.weight : 0;
      if (depths[input].links >= 0)
        depth.links = std::max(depth.links, depths[input].links + added);
    }
    checkpoints[node] = depth.links >= kCheckpointLinks && feeds_reduction[node] &&
                        !is_reduction(graph.nodes[node].operation.op);
    if (checkpoints[node]) depth.links = -1;
  }
  return checkpoints;
}

Grouping group_nodes(const Graph& graph, const std::vector<NodeType>& types) {
  return Grouper(graph, types).run();
}

}  // namespace trine
