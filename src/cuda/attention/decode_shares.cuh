// Stream-K scheduling for the decode kernel: how the teams of blocks (see DecodePlan) divide the
// keys of a batch, whose lengths only the device knows.
//
// Work is measured in grains, the keys that a block takes in one iteration. The sequences that this
// kernel handles are laid end to end on a line, each with an extra grain for the cost of its
// prologue and epilogue. Every block computes the prefix sum of that line, and its team takes an
// equal range of it, called a share. A sequence is cut into splits, called parts, at the boundaries
// between shares. With batch_invariant the cuts must not depend on the other sequences, so they
// follow from the sequence's own length, and a part belongs to the share in which it begins.
#pragma once

#include "cuda/attention/tile.cuh"
#include "cuda/device/indices.cuh"
#include "cuda/device/reduce.cuh"

namespace trine::cuda {

// Merging partial results takes about as long as this many grains, so a sequence that is no longer
// than this is never split.
inline constexpr int kWholeGrains = 4;
inline constexpr int kMinInvariantKeys = 512;

// A copy in shared memory of the sequence lengths, for a batch without q_starts.
//
// The previous kernel seldom writes the lengths. So a block reads them speculatively and finds its
// share before its PDL wait, and afterwards only checks that they have not changed.
class KnownLengths {
 public:
  static __device__ bool can_hold(const AttentionParams& params) {
    return params.q_starts.data == nullptr && params.seqs <= kCapacity;
  }

  // The whole block calls this. `settled` means that the lengths are final. Only then does it
  // report bad lengths, and return whether any has changed since the last call.
  template <int kThreads>
  __device__ bool read(const AttentionArguments& arguments, bool settled) {
    const AttentionParams& params = arguments.params;
    bool changed = false;
#pragma unroll 2
    for (int seq = threadIdx.x; seq < params.seqs; seq += kThreads) {
      const int64_t given = params.paged ? fresh_index(params.seq_lens, seq) : params.max_keys;
      const int length = given >= 0 && given <= params.max_keys ? static_cast<int>(given) : -1;
      if (settled && length < 0) atomicOr(arguments.errors, kBadLength);
      changed |= settled && length != lengths_[seq];
      lengths_[seq] = length;
    }
    return __syncthreads_or(changed) != 0;
  }

  __device__ Sequence sequence(const AttentionArguments& arguments, int seq) const {
    if (!can_hold(arguments.params)) return read_sequence(arguments, seq);
    return {seq, 0, arguments.params.queries, 0, max(lengths_[seq], 0), lengths_[seq] < 0};
  }

 private:
  static constexpr int kCapacity = 1024;

  int lengths_[kCapacity];
};

// The interval that one sequence occupies on the line. It is empty for a prefill sequence.
template <int kGrain>
struct Stretch {
  __device__ Stretch(const AttentionArguments& arguments, const KnownLengths& lengths, int seq)
      : sequence(lengths.sequence(arguments, seq)),
        begin(window_begin(arguments, sequence.own_key(0))) {
    const bool is_short = sequence.queries > 0 && sequence.queries <= arguments.plan.max_short;
    grains = is_short ? max(ceil_div(sequence.keys - begin, kGrain), 1) : 0;
    length = is_short
                 ? (grains / arguments.sequence_teams + 1) * arguments.plan.decode.sequence_teams
                 : 0;
  }

  Sequence sequence;
  int begin;  // The first key that any of its queries attends to.
  int grains;
  int length;  // The next multiple of sequence_teams above `grains`.
};

// One team's range of the line, in grains.
struct Share {
  int64_t length;  // The same for every team.
  int64_t end;     // Where this team's range ends.
  int64_t start;   // Where sequence `seq` starts, which is the first to overlap the range.
  int seq;
};

// Finds a team's share with a block-wide scan, so the whole block must call it. An empty share has
// start >= end.
template <int kGrain, int kThreads>
__device__ inline Share find_share(const AttentionArguments& arguments, const KnownLengths& lengths,
                                   int team) {
  __shared__ int64_t warp_totals[kThreads / 32];
  __shared__ Share found;
  const int seqs = arguments.params.seqs;
  const int run = ceil_div(seqs, kThreads);
  int seq = min(static_cast<int>(threadIdx.x) * run, seqs);
  int64_t own = 0;
  for (int i = seq; i < min(seq + run, seqs); ++i)
    own += Stretch<kGrain>(arguments, lengths, i).length;
  int64_t start = own;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int64_t below = __shfl_up_sync(kWholeWarp, start, distance);
    if (threadIdx.x % 32 >= distance) start += below;
  }
  if (threadIdx.x % 32 == 31) warp_totals[threadIdx.x / 32] = start;
  __syncthreads();
  start -= own;
  int64_t total = 0;
#pragma unroll
  for (int warp = 0; warp < kThreads / 32; ++warp) {
    if (warp == threadIdx.x / 32) start += total;
    total += warp_totals[warp];
  }

  const int64_t length = ceil_div(total, arguments.plan.decode.teams);
  const int64_t begin = team * length;
  if (begin >= total) return {};
  if (start <= begin && begin < start + own) {
    for (const int last = seq + run - 1; seq < last; ++seq) {
      const int64_t next = start + Stretch<kGrain>(arguments, lengths, seq).length;
      if (next > begin) break;
      start = next;
    }
    found = {length, min(begin + length, total), start, seq};
  }
  __syncthreads();
  return found;
}

// Returns the first grain of a sequence that belongs to `team` or to a later team.
template <int kGrain>
__device__ inline int first_grain(const Stretch<kGrain>& stretch, const Share& share, int team) {
  const int64_t grain = team * share.length - share.start;
  if (grain <= 0) return 0;
  return grain >= stretch.grains || stretch.grains <= kWholeGrains ? stretch.grains
                                                                   : static_cast<int>(grain);
}

// The splits of one sequence, as seen by one of the teams that work on it.
//
// Partial results wait in slots of scratch. The first team's block merges its own splits as it
// goes, alternating between two slots. Every other split has a slot to itself, which is normally
// one of its own block's. With batch_invariant a block may have many splits of a sequence, so they
// all use the slots of the first team's block.
struct Parts {
  __device__ int slot(const AttentionArguments& arguments, int part) const {
    if (arguments.params.batch_invariant) {
      return first_block * partial_slots(true) + (part < folded ? part % 2 : part + 1);
    }
    return (first_block + part * arguments.plan.decode.team_blocks) * partial_slots(false) +
           (part > 0);
  }

  int teams;
  int first_block;  // The first team's block for the same KV head and row tile.
  int count;
  int folded;  // How many of the `count` splits the first team has.
  // This team has the splits from `first` to `last` inclusive, of `keys` keys each.
  int first;
  int last;
  int first_key;
  int keys;
};

template <int kGrain>
__device__ inline Parts cut(const AttentionArguments& arguments, const Stretch<kGrain>& stretch,
                            const Share& share, int team) {
  const int begin = first_grain(stretch, share, team);
  const int end = first_grain(stretch, share, team + 1);
  const int first_team = begin > 0 ? static_cast<int>(share.start / share.length) : team;
  const int last_team = end < stretch.grains
                            ? static_cast<int>((share.start + stretch.grains - 1) / share.length)
                            : team;

  Parts parts;
  parts.teams = last_team - first_team + 1;
  parts.first_block = blockIdx.x - (team - first_team) * arguments.plan.decode.team_blocks;
  if (arguments.params.batch_invariant) {
    const int grains =
        max(ceil_div(stretch.grains, kMaxInvariantParts), kMinInvariantKeys / kGrain);
    parts.count = ceil_div(stretch.grains, grains);
    parts.folded = ceil_div(first_grain(stretch, share, first_team + 1), grains);
    parts.first = ceil_div(begin, grains);
    parts.last = ceil_div(end, grains) - 1;
    parts.keys = grains * kGrain;
    parts.first_key = stretch.begin + parts.first * parts.keys;
  } else {
    parts.count = parts.teams;
    parts.folded = 1;
    parts.first = parts.last = team - first_team;
    parts.keys = (end - begin) * kGrain;
    parts.first_key = stretch.begin + begin * kGrain;
  }
  return parts;
}

}  // namespace trine::cuda
