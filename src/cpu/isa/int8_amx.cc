// The int8 micro-kernel for Intel's AMX. One tdpbsud multiplies a tile of 16 tokens by 64 columns
// with a tile of 64 columns by 16 weight rows, which is exactly 16 lines of a panel of 8-bit
// fields. Four tiles hold the sums: of 16 tokens by four panels, or of 32 tokens by two.
//
// Tiles load only from memory, so narrower fields are first unpacked into a small ring in L1. That
// overlaps with the products, and is faster than reading a spread block from L2.
#ifdef __x86_64__
#include "cpu/isa/amx.h"
#include "cpu/isa/int8_kernel.h"

namespace trine::cpu {

extern const Int8Kernel kInt8Avx512Vnni;

namespace {

constexpr int kTileColumns = kLineBytes;
constexpr int kTileBytes = kTileHeight * kLineBytes;
static_assert(kTileColumns == kLongestSpan && kMostInt8Tokens == 2 * kTileHeight);

template <int kBits>
TRINE_AMX inline void unpack_tile(const uint8_t* lines, int64_t ahead, uint8_t* tile) {
  constexpr int kFields = 8 / kBits;
#pragma GCC unroll 8
  for (int line = 0; line < kTileHeight / kFields; ++line, lines += kLineBytes) {
    __builtin_prefetch(lines + ahead);
    const __m512i bytes = _mm512_load_si512(lines);
#pragma GCC unroll 4
    for (int field = 0; field < kFields; ++field, tile += kLineBytes) {
      _mm512_store_si512(
          tile, _mm512_srli_epi16(bytes, kBits * field) & _mm512_set1_epi8((1 << kBits) - 1));
    }
  }
}

// Adds the products of one tile's worth of columns to tiles 0 to 3. The weights' tiles are `apart`
// bytes from each other.
template <int kPanels>
TRINE_AMX inline void multiply_tiles(const int8_t* x, int64_t x_stride, const uint8_t* weights,
                                     int64_t apart) {
  order_memory(weights);
  _tile_loadd(4, x, x_stride);
  _tile_loadd(6, weights, kLineBytes);
  _tile_dpbsud(0, 4, 6);
  _tile_loadd(7, weights + apart, kLineBytes);
  _tile_dpbsud(1, 4, 7);
  if constexpr (kPanels == 2) {
    _tile_loadd(5, x + kTileHeight * x_stride, x_stride);
    _tile_dpbsud(2, 5, 6);
    _tile_dpbsud(3, 5, 7);
  } else {
    _tile_loadd(5, weights + 2 * apart, kLineBytes);
    _tile_dpbsud(2, 4, 5);
    _tile_loadd(6, weights + 3 * apart, kLineBytes);
    _tile_dpbsud(3, 4, 6);
  }
  order_memory();
}

template <int kBits, int kPanels>
TRINE_AMX void multiply_panels(const Int8Block& block, int first_panel) {
  constexpr int64_t kPackedBytes = bytes_of_columns(kBits, kTileColumns);
  const int64_t tiles = block.steps * kStepColumns / kTileColumns;
  const int64_t panel_bytes = block.panel_bytes;
  const uint8_t* codes = block.codes + first_panel * panel_bytes;
  const int8_t* x = block.x;
  const int64_t x_stride = block.x_stride;
  _tile_zero(0);
  _tile_zero(1);
  _tile_zero(2);
  _tile_zero(3);
  if constexpr (kBits == 8) {
    for (int64_t tile = 0; tile < tiles; ++tile) {
      const int64_t done = tile * kPackedBytes;
      const int64_t ahead = prefetch_distance(block.bytes_left - done, panel_bytes);
      for (int64_t line = 0; line < int64_t{kPanels} * kTileHeight; ++line) {
        __builtin_prefetch(codes + line % kPanels * panel_bytes + done + ahead +
                           line / kPanels * kLineBytes);
      }
      multiply_tiles<kPanels>(x + tile * kTileColumns, x_stride, codes + done, panel_bytes);
    }
  } else {
    // A tile load must wait until its stores have reached the cache, so unpacking runs ahead.
    constexpr int64_t kLead = 2;
    constexpr int64_t kRing = 4;
    alignas(kLineBytes) uint8_t ring[kRing][kPanels][kTileBytes];
    for (int64_t tile = 0; tile < tiles + kLead; ++tile) {
      const int64_t done = tile * kPackedBytes;
      const int64_t ahead = prefetch_distance(block.bytes_left - done, panel_bytes);
      for (int panel = 0; tile < tiles && panel < kPanels; ++panel) {
        unpack_tile<kBits>(codes + panel * panel_bytes + done, ahead, ring[tile % kRing][panel]);
      }
      if (const int64_t ready = tile - kLead; ready >= 0) {
        multiply_tiles<kPanels>(x + ready * kTileColumns, x_stride, ring[ready % kRing][0],
                                kTileBytes);
      }
    }
  }
  constexpr int64_t kStride = sizeof(*block.sums);
  const auto sums = [&](int tile) {
    return &block.sums[tile / kPanels * kTileHeight][(first_panel + tile % kPanels) * kPanelRows];
  };
  _tile_stored(0, sums(0), kStride);
  _tile_stored(1, sums(1), kStride);
  _tile_stored(2, sums(2), kStride);
  _tile_stored(3, sums(3), kStride);
}

void multiply(const Int8Block& block) {
  visit_bits(block.bits, [&](auto bits) {
    if (block.tokens <= kTileHeight) return multiply_panels<bits(), kBlockPanels>(block, 0);
    for (int panel = 0; panel < kBlockPanels; panel += 2) multiply_panels<bits(), 2>(block, panel);
  });
}

TRINE_AMX int64_t probe(int64_t rounds) {
  static constexpr char kBytes[kLineBytes + 1] =
      "Any bytes will do but zeros, which would take less power to add.";
  use_whole_tiles();
  _tile_loadd(4, kBytes, 0);
  _tile_loadd(5, kBytes, 0);
  for (int64_t round = 0; round < rounds; round += 4) {
    _tile_dpbsud(0, 4, 5);
    _tile_dpbsud(1, 4, 5);
    _tile_dpbsud(2, 4, 5);
    _tile_dpbsud(3, 4, 5);
  }
  release_tiles();
  return round_up(rounds, 4) * 2 * kTileHeight * kTileBytes;
}

}  // namespace

extern const Int8Kernel kInt8Amx{.multiply = multiply,
                                 .probe = probe,
                                 .wants_spread = false,
                                 .most_tokens = kMostInt8Tokens,
                                 .least_tokens = 4,
                                 .least_span = kTileColumns,
                                 .fallback = &kInt8Avx512Vnni,
                                 .enter = use_whole_tiles,
                                 .leave = release_tiles};

}  // namespace trine::cpu
#endif
