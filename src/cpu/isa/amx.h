// What the AMX micro-kernels share. A tile is a register of 16 rows of up to 64 bytes.
#pragma once

#include <immintrin.h>

#include <cstdint>

#define TRINE_AMX [[gnu::target("avx512f,avx512bw,amx-tile,amx-int8,amx-bf16")]]

namespace trine::cpu {

inline constexpr int kTileHeight = 16;

// GCC's tile intrinsics do not tell the compiler what memory they read.
inline void order_memory(const void* escaping = nullptr) {
  asm volatile("" : : "r"(escaping) : "memory");
}

// Tiles 0 to 3 get rows of `low_bytes`, and the others whole rows. The configuration belongs to the
// thread, where another library may have changed it since our last task.
TRINE_AMX inline void configure_tiles(uint16_t low_bytes) {
  const struct {
    uint8_t palette = 1;
    uint8_t reserved[15] = {};
    uint16_t row_bytes[16];
    uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
  } config{.row_bytes = {low_bytes, low_bytes, low_bytes, low_bytes, 64, 64, 64, 64}};
  order_memory(&config);
  _tile_loadconfig(&config);
  order_memory(&config);
}

inline void use_whole_tiles() { configure_tiles(64); }

// Tiles that are in use slow down every context switch.
TRINE_AMX inline void release_tiles() { _tile_release(); }

}  // namespace trine::cpu
