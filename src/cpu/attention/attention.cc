// Divides an attention call into tiles, and schedules them on the threads, longest first. A tile
// that is too much work for one thread is split along its keys (split-KV). work.h defines the
// terms, and explains why no choice made here can change a result.
#include <algorithm>
#include <atomic>
#include <cstring>
#include <span>
#include <vector>

#include "cpu/attention/work.h"
#include "cpu/kernels.h"
#include "runtime/parallel.h"

namespace trine::cpu {
namespace {

// With this many tasks for each thread, little time is lost waiting for the last ones.
constexpr int kTasksPerThread = 4;
// A thread needs two states for a tile: that of the current segment, and the running total.
constexpr int kStateRowsPerThread = 2 * kTileRows;

// A tile, with an estimate of its work for load balancing.
struct Job {
  AttentionTile tile;
  Range segments;
  int64_t cost = 0;
  int64_t segment_cost = 0;  // The cost of its longest segment.
};

// Describes one sequence. Padding rows past the last offset in q_starts are treated as an extra
// sequence with no keys, so that their outputs become 0.
AttentionTile sequence_of(const AttentionParams& params, int seq) {
  AttentionTile tile{.seq = seq, .queries = params.queries};
  const bool padding = seq == params.seqs;
  if (params.q_starts.data != nullptr) {
    tile.first_query = static_cast<int>(params.q_starts.at(seq));
    if (!padding) tile.queries = static_cast<int>(params.q_starts.at(seq + 1));
    tile.queries -= tile.first_query;
  }
  if (padding) return tile;
  if (params.kv_starts.data != nullptr) {
    tile.first_key = static_cast<int>(params.kv_starts.at(seq));
    tile.keys = static_cast<int>(params.kv_starts.at(seq + 1)) - tile.first_key;
  } else {
    tile.keys = params.paged ? static_cast<int>(params.seq_lens.at(seq)) : params.max_keys;
  }
  return tile;
}

std::vector<Job> list_jobs(const AttentionParams& params, int most_rows, int most_heads) {
  constexpr int kLoadCostInRows = 8;
  constexpr int kFinishCostInKeys = 16;
  std::vector<Job> jobs;
  for (int seq = 0; seq < params.seqs + (params.q_starts.data != nullptr ? 1 : 0); ++seq) {
    AttentionTile tile = sequence_of(params, seq);
    const int rows = tile.queries * params.group;
    if (rows == 0) continue;
    const int fitting =
        rows > kBandRows ? 1 : std::min(most_heads, kStreamedRows / round_up(rows, kRowMultiple));
    const int heads = ceil_div(params.kv_heads, ceil_div(params.kv_heads, fitting));
    for (int head = 0; head < params.kv_heads; head += heads) {
      tile.first_kv_head = head;
      tile.kv_heads = std::min(heads, params.kv_heads - head);
      for (tile.first_row = 0; tile.first_row < rows; tile.first_row += most_rows) {
        tile.rows = std::min(most_rows, rows - tile.first_row);
        const int keys = tile.span(params).size();
        const int64_t key_cost = int64_t{tile.kv_heads} * (tile.rows + kLoadCostInRows);
        jobs.push_back({tile, tile.segments(params), key_cost * (keys + kFinishCostInKeys),
                        key_cost * std::min(keys + kFinishCostInKeys, kSegmentKeys)});
      }
    }
  }
  return jobs;
}

int64_t cost_of(std::span<const Job> jobs) {
  int64_t cost = 0;
  for (const Job& job : jobs) cost += job.cost;
  return cost;
}

bool keeps_busy(std::span<const Job> jobs, int threads) {
  int64_t longest = 0;
  for (const Job& job : jobs) longest = std::max(longest, job.segment_cost);
  return cost_of(jobs) >= longest * threads * kTasksPerThread;
}

// Chooses the largest tiles that still keep every thread busy, and returns them costliest first.
// Large tiles are better because more rows share each load of a block, and more KV heads make the
// reads from the cache longer and contiguous.
std::vector<Job> plan_jobs(const AttentionParams& params, int threads) {
  std::vector<Job> jobs;
  for (int shrink = 1; shrink <= kStreamedHeads; shrink *= 2) {
    jobs = list_jobs(params, std::max(kTileRows / shrink, 2 * kBandRows), kStreamedHeads / shrink);
    if (threads == 1 || keeps_busy(jobs, threads)) break;
  }
  std::ranges::stable_sort(jobs, std::greater(), &Job::cost);
  return jobs;
}

// Hands out tasks in order. parallel_for gives each thread a share of consecutive tasks, so one
// thread would start with all the costliest.
template <class Body>
void for_each_singly(int threads, int64_t count, const Body& body) {
  std::atomic<int64_t> next = 0;
  parallel_for(threads, count, [&](int64_t, int thread) { body(next++, thread); });
}

// The choice must not depend on the number of queries, or decode and prefill would differ in bits.
SegmentKernels choose_segment_kernels(const Cpu& cpu, const AttentionParams& params) {
  const bool suits_unit = params.is_plain() && params.k.dtype == DType::kBF16 &&
                          params.k.step == 1 && params.v.step == 1;
  return cpu.target.bf16 != nullptr && suits_unit ? matrix_segment_kernels(cpu)
                                                  : segment_kernels(cpu);
}

int64_t workspace_floats(const Cpu& cpu, int dim) {
  return std::max(AttentionWorkspace(nullptr, dim).floats,
                  cpu.target.bf16 != nullptr ? MatrixWorkspace(nullptr, dim).floats : 0);
}

class Runner {
 public:
  Runner(const Cpu& cpu, const AttentionParams& params, int threads, float* scratch)
      : cpu_(cpu),
        params_(params),
        segment_(choose_segment_kernels(cpu, params)),
        state_(state_kernels(cpu)),
        threads_(threads),
        scratch_(scratch),
        workspace_floats_(workspace_floats(cpu, params.widest_dim())),
        states_{scratch + threads * workspace_floats_, row_stride(params.widest_dim())} {}

  // Runs each job on a single thread, which merges the segments as it goes.
  void run_whole(std::span<const Job> jobs) const {
    for_each_singly(threads_, std::ssize(jobs), [&](int64_t index, int thread) {
      const AttentionTile& tile = jobs[index].tile;
      const Range segments = jobs[index].segments;
      float* work = workspace(thread);
      const SoftmaxState total = states_.from(thread * kStateRowsPerThread);
      const SoftmaxState next = total.from(kTileRows);
      segment_.load_queries(params_, tile, work);
      segment_.attend(cpu_, params_, tile, segments.begin, work, total);
      for (int segment = segments.begin + 1; segment < segments.end; ++segment) {
        segment_.attend(cpu_, params_, tile, segment, work, next);
        for (int head = 0; head < tile.kv_heads; ++head) {
          state_.merge(params_, tile, head, next, total);
        }
      }
      for (int head = 0; head < tile.kv_heads; ++head) state_.finish(params_, tile, head, total);
    });
  }

  // Split-KV: runs each segment as a task of its own, and then merges the partial states. Scratch
  // holds a limited number of states, so the segments run in waves of as many as fit.
  void run_split(std::span<const Job> jobs) const {
    Wave wave;
    for (const Job& job : jobs) {
      const int rows = job.tile.state_rows();
      int total_row = wave.rows;
      for (int segment = job.segments.begin; segment < job.segments.end; ++segment) {
        const bool begun = segment > job.segments.begin;
        if (wave.rows + rows > threads_ * kStateRowsPerThread) {
          if (begun) wave.add_folds(job.tile, {total_row, wave.rows}, /*last=*/false);
          run(wave);
          wave = {.rows = begun ? rows : 0};
          // The job's running total is carried over as the first state of the next wave.
          std::memmove(states_.data, states_.values(total_row),
                       wave.rows * states_.stride * sizeof(float));
          total_row = 0;
        }
        wave.parts.push_back({&job.tile, segment, wave.rows});
        wave.rows += rows;
      }
      wave.add_folds(job.tile, {total_row, wave.rows}, /*last=*/true);
    }
    run(wave);
  }

 private:
  struct Wave {
    struct Part {
      const AttentionTile* tile;
      int segment;
      int row;
    };
    // A task that merges one KV head's partial states, which are stored in `rows`, into the first
    // of them. After the tile's `last` segment it also writes the output.
    struct Fold {
      const AttentionTile* tile;
      int head;
      Range rows;
      bool last;
    };

    void add_folds(const AttentionTile& tile, Range held, bool last) {
      for (int head = 0; head < tile.kv_heads; ++head) folds.push_back({&tile, head, held, last});
    }

    int rows = 0;
    std::vector<Part> parts{};
    std::vector<Fold> folds{};
  };

  void run(const Wave& wave) const {
    for_each_singly(threads_, std::ssize(wave.parts), [&](int64_t index, int thread) {
      const auto& [tile, segment, row] = wave.parts[index];
      float* work = workspace(thread);
      segment_.load_queries(params_, *tile, work);
      segment_.attend(cpu_, params_, *tile, segment, work, states_.from(row));
    });
    parallel_for(threads_, std::ssize(wave.folds), [&](int64_t index, int) {
      const auto& [tile, head, rows, last] = wave.folds[index];
      const SoftmaxState total = states_.from(rows.begin);
      for (int row = tile->state_rows(); row < rows.size(); row += tile->state_rows()) {
        state_.merge(params_, *tile, head, total.from(row), total);
      }
      if (last) state_.finish(params_, *tile, head, total);
    });
  }

  float* workspace(int thread) const { return scratch_ + thread * workspace_floats_; }

  const Cpu& cpu_;
  const AttentionParams& params_;
  SegmentKernels segment_;
  StateKernels state_;
  int threads_;
  float* scratch_;
  int64_t workspace_floats_;
  SoftmaxState states_;
};

}  // namespace

size_t attention_scratch(const Cpu& cpu, int dim) {
  const int64_t states = kStateRowsPerThread * row_stride(dim);
  return cpu.threads * (workspace_floats(cpu, dim) + states) * sizeof(float);
}

void attention(const Cpu& cpu, const AttentionParams& params, std::byte* scratch) {
  std::vector<Job> jobs = plan_jobs(params, cpu.threads);
  const int64_t total_cost = cost_of(jobs);
  const int threads = threads_for(cpu.threads, total_cost * params.widest_dim());

  // A job that is a large part of one thread's share is split by segment over all threads. Large
  // jobs with a single segment run in the same waves, so that they need no parallel region of their
  // own.
  const int64_t large = threads == 1 ? total_cost : total_cost / threads / kTasksPerThread;
  const auto small = std::ranges::find_if(jobs, [&](const Job& job) { return job.cost <= large; });
  const bool splits =
      std::any_of(jobs.begin(), small, [](const Job& job) { return job.segments.size() > 1; });
  const Runner runner(cpu, params, threads, reinterpret_cast<float*>(scratch));
  if (splits) runner.run_split({jobs.begin(), small});
  runner.run_whole({splits ? small : jobs.begin(), jobs.end()});
}

}  // namespace trine::cpu
