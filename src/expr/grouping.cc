#include "expr/grouping.h"

#include <algorithm>
#include <numeric>
#include <set>
#include <utility>

namespace trine {
namespace {

// Each reduction holds registers and shared memory for the whole kernel, so their number is
// limited.
constexpr size_t kMaxGroupReductions = 32;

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
    for (int node = 0; node < std::ssize(types_); ++node) {
      if (evaluated[node] && is_reduction(graph_.nodes[node].operation.op)) place_reduction(node);
    }
    // Larger results are placed first, because a smaller one that is written in place may overwrite
    // an argument that they broadcast.
    std::vector<int> order(graph_.results.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, std::greater(), [&](int index) {
      return Tensor(nullptr, DType::kF32, types_[graph_.results[index]].shape).elements();
    });
    for (const int index : order) place_result(index);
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

  void place_result(int index) {
    const int node = graph_.results[index];
    Group wanted = group_over(types_[node].shape, 0);
    for (auto id = static_cast<int>(grouping_.groups.size()) - 1; id >= 0; --id) {
      Group& group = grouping_.groups[id];
      for (const Span span : {group.whole(), group.kept()}) {
        if (part_of(group.domain, span).shape() == wanted.domain && fits(node, span, id)) {
          group.results.push_back({index, span});
          return;
        }
      }
    }
    wanted.results.push_back({index, wanted.whole()});
    grouping_.groups.push_back(std::move(wanted));
  }

  // Whether group `id` can evaluate the node. Each reduction that the node depends on must come
  // from an earlier group, or from this one with one value for each of its rows.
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
        if (owner > id || (owner == id && (!may_use_own || span != group.kept()))) return false;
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

Grouping group_nodes(const Graph& graph, const std::vector<NodeType>& types) {
  return Grouper(graph, types).run();
}

}  // namespace trine
