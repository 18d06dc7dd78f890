#include "cpu/attention/backward_work.h"

#include <utility>

namespace trine::cpu::backward {
namespace {

// A task for each KV head of each sequence.
std::vector<Task> whole_tasks(const AttentionBackwardParams& params) {
  const AttentionParams& forward = params.forward;
  std::vector<Task> tasks;
  const auto add = [&](int outer, Span queries, Span keys) {
    if (queries.size() == 0 && keys.size() == 0) return;
    for (int head = 0; head < forward.kv_heads; ++head) {
      tasks.push_back({outer, head, queries, keys, {0, queries.size()}, {0, keys.size()}});
    }
  };
  if (!params.is_packed()) {
    for (int seq = 0; seq < forward.seqs; ++seq)
      add(seq, {0, forward.queries}, {0, forward.max_keys});
    return tasks;
  }
  const auto at = [](const Indices& starts, int seq) { return static_cast<int>(starts.at(seq)); };
  for (int seq = 0; seq < forward.seqs; ++seq) {
    add(0, {at(forward.q_starts, seq), at(forward.q_starts, seq + 1)},
        {at(forward.kv_starts, seq), at(forward.kv_starts, seq + 1)});
  }
  // Padding meets nothing, so its gradients come out as 0.
  add(0, {at(forward.q_starts, forward.seqs), forward.queries}, {0, 0});
  add(0, {0, 0}, {at(forward.kv_starts, forward.seqs), forward.max_keys});
  return tasks;
}

bool gains_from_splitting(const std::vector<Task>& tasks, int threads) {
  constexpr double kSplitCost = 1.5;  // Seven products for five, and more packing.
  double total = 0;
  double largest = 0;
  for (const Task& task : tasks) {
    const double work = static_cast<double>(task.queries.size()) * task.keys.size();
    total += work;
    largest = std::max(largest, work);
  }
  if (total == 0) return false;
  const auto count = static_cast<double>(tasks.size());
  const auto rounds = static_cast<double>(ceil_div(std::ssize(tasks), threads));
  return kSplitCost * total / threads < std::max(largest, rounds * total / count);
}

std::vector<Task> split(const std::vector<Task>& whole, int group) {
  // A run must be long enough to pay for transposing each block of keys again.
  const int run = kBlockQueries * ceil_div(4, std::max(group, 1));
  std::vector<Task> parts;
  for (const Task& task : whole) {
    for (int first = 0; first < task.keys.size(); first += kBlockKeys) {
      Task& part = parts.emplace_back(task);
      part.own_keys = task.own_keys.within({first, first + kBlockKeys});
      part.finds_queries = false;
    }
    for (int first = 0; first < task.queries.size(); first += run) {
      Task& part = parts.emplace_back(task);
      part.own_queries = task.own_queries.within({first, first + run});
      part.finds_keys = false;
    }
  }
  return parts;
}

}  // namespace

std::vector<Task> plan_tasks(const AttentionBackwardParams& params, int threads) {
  std::vector<Task> tasks = whole_tasks(params);
  if (gains_from_splitting(tasks, threads)) tasks = split(tasks, params.forward.group);
  int64_t rows = 0;
  for (Task& task : tasks)
    task.first_sum = std::exchange(rows, rows + task.rows_of_sums(params.forward));
  return tasks;
}

}  // namespace trine::cpu::backward
