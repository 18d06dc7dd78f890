// One block's part of the GEMV: a linear layer for up to eight tokens. Its speed is that at which
// the weights stream from memory. The kernel of stream_kernel.cuh runs it once, and the persistent
// kernel once for each layer.
//
// A block takes consecutive panels. As in stream-K, its warps take equal ranges of their chunks
// (layout.h) regardless of where panels end, so K is split wherever N alone would leave warps idle.
// StreamLayout describes the shared memory.
//
// Each warp first fills a cp.async pipeline of its own with weights, which needs no input. The
// block then prepares the tokens in shared memory (stream_tokens.cuh). Each token is one column of
// mma's B operand, or three for the terms of an f32. Warp w leaves its partial sums for panel p in
// slot p + w of shared memory, and finally one thread for each result adds them up in a fixed order
// (stream_output.cuh).
#pragma once

#include "cuda/device/swizzle.cuh"
#include "cuda/linear/stream_tokens.cuh"
#include "cuda/linear/warp_product.cuh"

namespace trine::cuda {

// A warp multiplies one panel by the eight columns of mma, among which the terms of an f32 also
// lie.
template <class Base>
struct StreamTraits : Base {
  static constexpr int kPanels = 1;
  static constexpr int kTokens = 8;
  static constexpr int kTerms = 1;
};

// The panels of one block, in each half of a gated matrix.
struct BlockPanels {
  __device__ __forceinline__ BlockPanels(const StreamLayout& layout, int block)
      : first(block * layout.block_panels + min(block, layout.longer_blocks)),
        count(min(layout.block_panels + (block < layout.longer_blocks), layout.panels - first)) {}

  int first;
  int count;  // It is not positive if the block has none.
};

inline constexpr int kSlotBytes = kPanelRows * sizeof(float);

// The offset in shared memory of a warp's partial sums of a panel, for the first column.
__device__ __forceinline__ int sums_at(const StreamLayout& layout, int half, int panel, int warp) {
  return StreamLayout::kStatisticsBytes + (half * layout.half_slots + panel + warp) * kSlotBytes;
}

// One warp's range of the weights. `shared` is the address of the block's shared memory.
//
// A layer this small takes about as long as its instructions take to issue. So whatever can be
// worked out before the input arrives is, and the loops keep running addresses.
template <class Traits>
class WarpStream {
 public:
  // Starts the loads that fill the warp's pipeline, unless the caller loads the block's whole
  // share.
  __device__ __forceinline__ WarpStream(const LinearArguments& arguments, const BlockPanels& panels,
                                        uint32_t shared, bool is_preloaded = false)
      : arguments_(arguments),
        chunks_(arguments.chunks),
        ring_chunks_(arguments.plan.stream.ring_chunks),
        slot_bytes_(kReadsEntries ? arguments.plan.stream.slot_bytes : kChunkBytes),
        entry_step_(arguments.chunk_entry_bytes),
        is_held_(Traits::kBits == 2 && arguments.plan.stream.warp_chunks <= ring_chunks_ &&
                 (!kReadsEntries || entry_step_ > 0)),
        is_unusual_(ring_chunks_ != kRing || (entry_step_ == 0 && slot_bytes_ > kChunkBytes)) {
    const WeightPanels& weight = arguments.params.weight;
    const StreamLayout& layout = arguments.plan.stream;
    const int lane = ptx::thread_index() % 32;
    const int in_block = own_warp();
    const int half = in_block >= StreamLayout::kWarps / 2 ? layout.gated : 0;
    const int warp = in_block - half * (StreamLayout::kWarps / 2);
    const int begin = warp * layout.warp_chunks;
    const int panel = begin / arguments.by_chunks;
    left_ = min(layout.warp_chunks, panels.count * chunks_ - begin);
    chunk_ = next_chunk_ = begin - panel * chunks_;
    ring_ = shared + layout.rings_at + in_block * layout.ring_bytes;

    const int first_panel = half * layout.panels + panels.first + panel;
    if constexpr (kDense) {
      const int row = first_panel * kPanelRows + lane / 8;
      rows_left_ = static_cast<int>(weight.rows) - row;
      source_ = weight.data + (int64_t{row} * chunks_ + chunk_) * kBoxBytes + lane % 8 * 16;
    } else {
      source_ = weight.data + (int64_t{first_panel} * chunks_ + chunk_) * kChunkBytes + lane * 16;
      entries_ = weight.scales + first_panel * weight.groups * arguments.entry_bytes +
                 chunk_ * entry_step_ + lane * 16;
    }
    if (is_held_) {
      if (!is_preloaded) fetch_all();
    } else {
#pragma unroll 1
      for (int slot = 0; slot < ring_chunks_; ++slot) fetch(ring_ + slot * slot_bytes_, slot);
    }
    chunk_ |= sums_at(layout, half, panel, warp) << kSumsShift;
    ptx::pin(chunk_);
    ptx::pin(ring_);
  }

  // Waits for the block's prepared tokens, multiplies by them, and leaves the partial sums in
  // shared memory.
  __device__ __forceinline__ void multiply(uint32_t shared, int tokens) {
    constexpr int kTerms = terms_of(kOperand);
    const StreamLayout& layout = arguments_.plan.stream;
    const int lane = ptx::thread_index() % 32;
    const int columns = tokens * kTerms;
    const int column = lane / 4;
    uint32_t first_tokens = shared + layout.activations_at + lane % 4 * 16 +
                            column / kTerms * layout.token_bytes + column % kTerms * kBoxBytes;
    TokenReader reader(column < columns);
    const int column_bytes = layout.column_bytes;
    uint32_t to =
        shared + (chunk_ >> kSumsShift) + lane % 4 * 2 * column_bytes + lane / 4 * sizeof(Result);
    chunk_ &= (1 << kSumsShift) - 1;
    ptx::pin(first_tokens);
    ptx::pin(to);
    // Each half of a chunk has its own accumulators, so that two chains of mma overlap. Scales that
    // last for a chunk need only the first set.
    WarpSums<Traits> sums[2] = {WarpSums<Traits>(arguments_), WarpSums<Traits>(arguments_)};
    const auto end_panel = [&] {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        Result result = sums[0].result(0, i);
        if constexpr (kTwoChains) result += sums[1].result(0, i);
        sums[0].result(0, i) = sums[1].result(0, i) = 0;
        if (lane % 4 * 2 < columns)
          ptx::shared_pointer<Result>(to + i % 2 * column_bytes)[i / 2 * 8] = result;
      }
      to += kSlotBytes;
      chunk_ = 0;
    };
    uint32_t slot = ring_;
    if (is_held_) ptx::wait_copies<0>();
    sync_stream();

    with_group_mask(arguments_, sums[0], [&](auto) {
      if (is_held_) {
#pragma unroll 1
        while (left_ > 0) {
          const int run = min(left_, chunks_ - chunk_);
          left_ -= run;
          uint32_t own_tokens = first_tokens + chunk_ * kTokenBytes;
          constexpr int kUnrolled = kOperand == Operand::kInt8 && !kReadsEntries ? 2 : 1;
#pragma unroll kUnrolled
          for (int i = 0; i < run; ++i, slot += slot_bytes_, own_tokens += kTokenBytes, ++chunk_) {
            multiply_chunk(slot, reader, own_tokens, sums);
          }
          end_panel();
        }
        return;
      }
      const uint32_t ring_end = ring_ + ring_chunks_ * slot_bytes_;
#pragma unroll 1
      while (left_ > 0) {
        const int after = max(left_ - (chunks_ - chunk_), 0);
#pragma unroll 1
        for (; left_ > after; --left_, ++chunk_) {
          ptx::wait_copies<kRing - 1>();
          if constexpr (kSharesCopies) __syncwarp();
          multiply_chunk(slot, reader, first_tokens + chunk_ * kTokenBytes, sums);
          if constexpr (kSharesCopies) __syncwarp();
          fetch(slot, ring_chunks_);
          slot += slot_bytes_;
          if (slot == ring_end) slot = ring_;
        }
        end_panel();
      }
    });
  }

 private:
  using Result = typename WarpSums<Traits>::Result;
  static constexpr Operand kOperand = Traits::kOperand;
  static constexpr bool kDense = Traits::kBits == kDenseBits;
  static constexpr bool kReadsEntries = Traits::kStepwise || Traits::kFolded;
  // Whether a lane reads what other lanes have copied.
  static constexpr bool kSharesCopies = kReadsEntries || kDense;
  static constexpr bool kIsRolled =
      Traits::kStepwise && Traits::kBits > 2;  // The loop over a chunk's halves.
  static constexpr bool kTwoChains = !kReadsEntries;
  static constexpr int kRing = StreamLayout::full_ring(Traits::kBits);
  static constexpr int kChunkBytes = chunk_bytes(Traits::kBits);
  static constexpr int kMostEntryBytes = (Traits::kBits > 2 ? 2 : 1) * kPlaneBytes;  // Of a chunk.
  static constexpr int kTokenBytes =
      kDense ? kBoxBytes : chunk_boxes(kOperand) * kBoxBytes;  // Of a chunk.
  // Until multiply(), the top of chunk_ holds the offset of the partial sums, which saves a
  // register.
  static constexpr int kSumsShift = 16;

  __device__ __forceinline__ void fetch_all() {
    const int own = threadIdx.x % 32 * 16;
#pragma unroll
    for (int i = 0; i < kRing; ++i) {
      const uint32_t to = ring_ + own + i * slot_bytes_;
      ptx::copy_async_if(i < left_, to, source_ + i * kChunkBytes);
      if constexpr (kReadsEntries)
        ptx::copy_async_if(i < left_ && own < entry_step_, to + kChunkBytes,
                           entries_ + i * entry_step_);
    }
    ptx::commit_copies();
  }

  // Loads the next chunk, if there is one, into a slot of the pipeline. It is `ahead` chunks past
  // the one to multiply.
  __device__ __forceinline__ void fetch(uint32_t slot, int ahead) {
    const uint32_t to = slot + threadIdx.x % 32 * 16;
    if constexpr (kDense) {
      if (ahead < left_) fetch_rows(slot);
    } else {
      fetch_codes(to, ahead < left_);
    }
    if (is_unusual_) {
      if (kReadsEntries && entry_step_ == 0 && ahead < left_) fetch_shared_entries(to);
      // wait_copies takes a constant, so a half ring pads its count with empty groups.
      if (ring_chunks_ != kRing) ptx::commit_copies();
    }
    ptx::commit_copies();
  }

  __device__ __forceinline__ void fetch_rows(uint32_t to) {
    const unsigned lane = threadIdx.x % 32;
    const int row_bytes = chunks_ * kBoxBytes;
#pragma unroll
    for (int row = 0; row < kPanelRows; row += 4) {
      ptx::copy_async(to + swizzled<kBoxBytes>(row + lane / 8, lane % 8), source_ + row * row_bytes,
                      row < rows_left_);
    }
    source_ += kBoxBytes;
    if (++next_chunk_ < chunks_) return;
    next_chunk_ = 0;
    source_ += (kPanelRows - 1) * row_bytes;
    rows_left_ -= kPanelRows;
  }

  __device__ __forceinline__ void fetch_codes(uint32_t to, bool exists) {
#pragma unroll
    for (int byte = 0; byte < kChunkBytes; byte += kPlaneBytes)
      ptx::copy_async_if(exists, to + byte, source_ + byte);
    source_ += kChunkBytes;
    if constexpr (kReadsEntries) {
#pragma unroll
      for (int byte = 0; byte < kMostEntryBytes; byte += kPlaneBytes) {
        ptx::copy_async_if(exists && byte + threadIdx.x % 32 * 16 < entry_step_,
                           to + kChunkBytes + byte, entries_ + byte);
      }
      entries_ += entry_step_;
    }
  }

  // The entries of groups that span chunks are found from the start of the panel's. Those of the
  // padding are filled with zeros.
  __device__ __forceinline__ void fetch_shared_entries(uint32_t to) {
    const int own = threadIdx.x % 32 * 16;
    const int panel_bytes =
        static_cast<int>(arguments_.params.weight.groups) * arguments_.entry_bytes;
    const int first =
        group_of<Traits>(arguments_, next_chunk_ * kChunkSlices) * arguments_.entry_bytes;
#pragma unroll
    for (int byte = 0; byte < kMostEntryBytes; byte += kPlaneBytes) {
      if (kChunkBytes + byte + own >= slot_bytes_) break;
      ptx::copy_async(to + kChunkBytes + byte, entries_ + first + byte,
                      first + byte + own < panel_bytes);
    }
    if (++next_chunk_ < chunks_) return;
    next_chunk_ = 0;
    entries_ += panel_bytes;
  }

  __device__ __forceinline__ void multiply_chunk(uint32_t address, TokenReader& reader,
                                                 uint32_t tokens, WarpSums<Traits> (&sums)[2]) {
    if constexpr (kDense) {
      const unsigned lane = threadIdx.x % 32;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        uint32_t b[4];
        reader.load(b, tokens + half * 64, half);
#pragma unroll
        for (int step = 0; step < 2; ++step) {
          uint32_t a[4];
          ptx::load_matrices(
              a, address + swizzled<kBoxBytes>(lane % 16, 4 * half + 2 * step + lane / 16));
          ptx::mma<ElementOf<kOperand>>(sums[half].sums[0], a, b[2 * step], b[2 * step + 1]);
        }
      }
    } else {
      const auto* slot = ptx::shared_pointer<const std::byte>(address);
      const auto load_tokens = [&](uint32_t (&b)[4], int step, int) {
        constexpr int kSteps = kHalfSteps<kOperand>;
        reader.load(b, tokens + step / kSteps * (kTokenBytes / 2) + step % kSteps * 32,
                    kIsRolled ? 0 : step / 2 % 2);
      };
      const auto entry_of = [&](int, int slice) {
        // The first slice's entry is the first, which spares trits a division.
        const int group = slice == 0 ? 0 : groups_from<Traits>(arguments_, chunk_, slice);
        return slot + kChunkBytes + group * arguments_.entry_bytes;
      };
      sums[0].start_chunk(arguments_, chunk_, chunk_ + 1 == chunks_ || left_ == 1);
      HalfChunk<Traits::kBits> codes[2][1];
      if constexpr (Traits::kBits == 2) {
        HalfChunk<2>::load_both(slot, kPlaneBytes, codes[0][0], codes[1][0]);
        multiply_half(arguments_, codes[0], 0, load_tokens, entry_of, sums[0]);
        multiply_half(arguments_, codes[1], 1, load_tokens, entry_of, sums[kTwoChains ? 1 : 0]);
      } else {
        // Wider codes leave registers for only one half at a time.
        constexpr int kUnrolled = kIsRolled ? 1 : 2;
#pragma unroll kUnrolled
        for (int half = 0; half < 2; ++half) {
          codes[0][0] = HalfChunk<Traits::kBits>::load(slot, kPlaneBytes, half);
          multiply_half(arguments_, codes[0], half, load_tokens, entry_of,
                        sums[kTwoChains ? half : 0]);
        }
      }
    }
  }

  const LinearArguments& arguments_;
  int chunks_;
  int ring_chunks_;
  int slot_bytes_;
  int entry_step_;
  bool is_held_;     // Whether the ring holds all the warp's chunks, which needs no pipeline.
  bool is_unusual_;  // It spares the usual fetch all branches but one.
  uint32_t ring_;
  // The chunks still to be multiplied, and the place of the next within its panel.
  int left_;
  int chunk_;
  // Where the loads have got to, with this lane's addresses.
  int next_chunk_;
  int rows_left_;
  const uint8_t* source_;
  const std::byte* entries_;
};

}  // namespace trine::cuda
