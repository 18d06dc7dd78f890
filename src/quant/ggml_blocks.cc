// Each type is a struct with the fields of one block, in the file's order. `unpack` writes the
// block's signed codes, and `scale` gives the scale and the offset of one of its groups. A block is
// copied out of the file first, so that the compiler knows that the codes do not overlap it, and
// turns each loop into a few operations on vectors of bytes.
#include "quant/ggml_blocks.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <cstring>

#include "core/fail.h"
#include "core/floats.h"
#include "quant/fewest_scales.h"
#include "runtime/parallel.h"

namespace trine {
namespace {

template <class T>
T load(const uint8_t* bytes, int64_t index = 0) {
  T value;
  std::memcpy(&value, bytes + index * sizeof(T), sizeof(T));
  return value;
}

// codes[i] = the field of kBits bits at kShift in bytes[i], less `bias`.
template <int kCount, int kBits, int kShift>
void unpack_field(const uint8_t* bytes, int bias, int8_t* codes) {
  for (int i = 0; i < kCount; ++i) {
    codes[i] = static_cast<int8_t>(((bytes[i] >> kShift) & ((1 << kBits) - 1)) - bias);
  }
}

// The low halves of the bytes, and then the high halves.
template <int kCount>
void unpack_nibbles(const uint8_t* bytes, int bias, int8_t* codes) {
  unpack_field<kCount, 4, 0>(bytes, bias, codes);
  unpack_field<kCount, 4, 4>(bytes, bias, codes + kCount);
}

// Four runs of 32 codes, one from each pair of bits of 32 bytes, with the lowest pair first.
void unpack_pairs(const uint8_t* bytes, int bias, int8_t* codes) {
  unpack_field<32, 2, 0>(bytes, bias, codes);
  unpack_field<32, 2, 2>(bytes, bias, codes + 32);
  unpack_field<32, 2, 4>(bytes, bias, codes + 64);
  unpack_field<32, 2, 6>(bytes, bias, codes + 96);
}

// For types in which a byte holds neighbouring codes: the codes of every byte, lowest bits first.
template <int kBits>
constexpr auto spread_table(int step, int bias) {
  std::array<std::array<int8_t, 8 / kBits>, 256> table{};
  for (int byte = 0; byte < 256; ++byte) {
    for (int i = 0; i < 8 / kBits; ++i) {
      table[byte][i] =
          static_cast<int8_t>(((byte >> (kBits * i)) & ((1 << kBits) - 1)) * step - bias);
    }
  }
  return table;
}

template <class Table, size_t kCount>
void spread(const Table& table, const uint8_t (&bytes)[kCount], int8_t* codes) {
  for (const uint8_t byte : bytes) {
    std::memcpy(codes, table[byte].data(), table[byte].size());
    codes += table[byte].size();
  }
}

void unpack_five_bits(const uint8_t* low, const uint8_t (&high)[4], int bias, int8_t* codes) {
  static constexpr auto kSixteens = spread_table<1>(16, 0);
  int8_t sixteens[32];
  spread(kSixteens, high, sixteens);
  unpack_nibbles<16>(low, bias, codes);
  for (int i = 0; i < 32; ++i) codes[i] = static_cast<int8_t>(codes[i] + sixteens[i]);
}

// Whether some pair of bits is 3, which is one more than a trit's largest code.
template <size_t kCount>
bool has_three(const uint8_t (&bytes)[kCount]) {
  uint8_t both = 0;
  for (const uint8_t byte : bytes) both |= byte & (byte >> 1);
  return (both & 0x55) != 0;
}

struct Scale {
  float factor;
  float offset = 0;
};

// A type that stores unsigned codes has them shifted down by `bias`, and its offset makes up for
// it.
Scale biased(float factor, float least, int bias) {
  return {factor, least + static_cast<float>(bias) * factor};
}

template <int kBlockWeights, int kCodeBits, int kGroupWeights = kBlockWeights>
struct Layout {
  static constexpr int kWeights = kBlockWeights;
  static constexpr int kBits = kCodeBits;
  static constexpr int kGroups = kBlockWeights / kGroupWeights;
  static constexpr bool kHasOffsets = false;
};

struct Q8Zero : Layout<32, 8> {
  void unpack(int8_t* codes) const { std::memcpy(codes, qs, sizeof(qs)); }
  Scale scale(int /*group*/) const { return {float{d}}; }

  F16 d;
  int8_t qs[32];
};

struct Q4Zero : Layout<32, 4> {
  void unpack(int8_t* codes) const { unpack_nibbles<16>(qs, 8, codes); }
  Scale scale(int /*group*/) const { return {float{d}}; }

  F16 d;
  uint8_t qs[16];
};

struct Q4One : Layout<32, 4> {
  static constexpr bool kHasOffsets = true;
  void unpack(int8_t* codes) const { unpack_nibbles<16>(qs, 8, codes); }
  Scale scale(int /*group*/) const { return biased(float{d}, float{m}, 8); }

  F16 d, m;
  uint8_t qs[16];
};

struct Q5Zero : Layout<32, 8> {
  void unpack(int8_t* codes) const { unpack_five_bits(qs, qh, 16, codes); }
  Scale scale(int /*group*/) const { return {float{d}}; }

  F16 d;
  uint8_t qh[4], qs[16];
};

// Its codes stay unsigned, so that the offsets stay exact in f16.
struct Q5One : Layout<32, 8> {
  static constexpr bool kHasOffsets = true;
  void unpack(int8_t* codes) const { unpack_five_bits(qs, qh, 0, codes); }
  Scale scale(int /*group*/) const { return {float{d}, float{m}}; }

  F16 d, m;
  uint8_t qh[4], qs[16];
};

// Eight scales and eight minimums of 6 bits each, as multiples of d and m.
struct KScales {
  Scale at(int group, int bias) const {
    const int factor = group < 4 ? s[group] & 63 : (s[group + 4] & 15) + 16 * (s[group - 4] >> 6);
    const int least = group < 4 ? s[group + 4] & 63 : (s[group + 4] >> 4) + 16 * (s[group] >> 6);
    return biased(float{d} * static_cast<float>(factor), -float{m} * static_cast<float>(least),
                  bias);
  }

  F16 d, m;
  uint8_t s[12];
};

struct Q4K : Layout<256, 4, 32> {
  static constexpr bool kHasOffsets = true;
  void unpack(int8_t* codes) const {
    for (ptrdiff_t i = 0; i < 4; ++i) unpack_nibbles<32>(qs + 32 * i, 8, codes + 64 * i);
  }
  Scale scale(int group) const { return scales.at(group, 8); }

  KScales scales;
  uint8_t qs[128];
};

struct Q5K : Layout<256, 8, 32> {
  static constexpr bool kHasOffsets = true;
  void unpack(int8_t* codes) const {
    for (ptrdiff_t i = 0; i < 4; ++i) unpack_nibbles<32>(qs + 32 * i, 16, codes + 64 * i);
    for (int group = 0; group < kGroups; ++group, codes += 32) {
      const auto bit = static_cast<uint8_t>(1 << group);
      for (int i = 0; i < 32; ++i) {
        codes[i] = static_cast<int8_t>(codes[i] + ((qh[i] & bit) != 0 ? 16 : 0));
      }
    }
  }
  Scale scale(int group) const { return scales.at(group, 16); }

  KScales scales;
  uint8_t qh[32], qs[128];
};

struct Q6K : Layout<256, 8, 16> {
  void unpack(int8_t* codes) const {
    for (ptrdiff_t half = 0; half < 2; ++half, codes += 128) {
      int8_t high[128];
      unpack_pairs(qh + 32 * half, 0, high);
      unpack_nibbles<64>(ql + 64 * half, 32, codes);
      for (int i = 0; i < 128; ++i) codes[i] = static_cast<int8_t>(codes[i] + 16 * high[i]);
    }
  }
  Scale scale(int group) const { return {float{d} * static_cast<float>(s[group])}; }

  uint8_t ql[128], qh[64];
  int8_t s[16];
  F16 d;
};

// A byte is a fraction of 256, and its digits in base 3 are the codes.
struct Tq1 : Layout<256, 2> {
  template <int kCount>
  static void unpack_digits(const uint8_t* bytes, int digits, int8_t* codes) {
    uint8_t rest[kCount];
    std::memcpy(rest, bytes, kCount);
    for (int digit = 0; digit < digits; ++digit, codes += kCount) {
      for (int i = 0; i < kCount; ++i) {
        codes[i] = static_cast<int8_t>(int{rest[i] > 170} - int{rest[i] < 86});
        rest[i] = static_cast<uint8_t>(3 * rest[i]);
      }
    }
  }
  void unpack(int8_t* codes) const {
    unpack_digits<32>(qs, 5, codes);
    unpack_digits<16>(qs + 32, 5, codes + 160);
    unpack_digits<4>(qh, 4, codes + 240);
  }
  Scale scale(int /*group*/) const { return {float{d}}; }

  uint8_t qs[48], qh[4];
  F16 d;
};

struct Tq2 : Layout<256, 2> {
  void unpack(int8_t* codes) const {
    unpack_pairs(qs, 1, codes);
    unpack_pairs(qs + 32, 1, codes + 128);
  }
  Scale scale(int /*group*/) const { return {float{d}}; }
  bool has_plus_two() const { return has_three(qs); }

  uint8_t qs[64];
  F16 d;
};

struct Q1 : Layout<128, 2> {
  static constexpr auto kSigns = spread_table<1>(2, 1);
  void unpack(int8_t* codes) const { spread(kSigns, qs, codes); }
  Scale scale(int /*group*/) const { return {float{d}}; }

  F16 d;
  uint8_t qs[16];
};

template <int kCount>
struct Q2 : Layout<kCount, 2> {
  static constexpr auto kCodes = spread_table<2>(1, 1);
  void unpack(int8_t* codes) const { spread(kCodes, qs, codes); }
  Scale scale(int /*group*/) const { return {float{d}}; }
  bool has_plus_two() const { return has_three(qs); }

  F16 d;
  uint8_t qs[kCount / 4];
};

template <class Block>
void unpack_row(const BlockMatrix& matrix, int64_t row, int8_t* codes) {
  const int64_t blocks = matrix.columns / Block::kWeights;
  const uint8_t* bytes = matrix.data + row * blocks * sizeof(Block);
  for (int64_t index = 0; index < blocks; ++index, codes += Block::kWeights) {
    const auto block = load<Block>(bytes, index);
    block.unpack(codes);
    // fewest_scales may give such a block its neighbours' scale.
    if (Block::kBits == 2 && block.scale(0).factor == 0) std::fill_n(codes, Block::kWeights, 0);
  }
}

template <class Block>
CodeMatrix read_blocks(const std::string& what, const BlockMatrix& matrix) {
  const int64_t blocks = matrix.columns / Block::kWeights;
  const int64_t groups = blocks * Block::kGroups;
  GroupScales scales{{matrix.rows, groups},
                     std::vector<float>(matrix.rows * groups),
                     std::vector<float>(Block::kHasOffsets ? matrix.rows * groups : 0)};
  std::atomic<int> bits = Block::kBits;
  parallel_for(default_threads(), matrix.rows, [&](int64_t row, int) {
    for (int64_t index = row * blocks; index < (row + 1) * blocks; ++index) {
      const auto block = load<Block>(matrix.data, index);
      for (int group = 0; group < Block::kGroups; ++group) {
        const auto [factor, offset] = block.scale(group);
        if (!std::isfinite(factor + offset)) {
          fail(what, " has a scale that is NaN or infinite in row ", row);
        }
        scales.values[index * Block::kGroups + group] = factor;
        if constexpr (Block::kHasOffsets) scales.offsets[index * Block::kGroups + group] = offset;
      }
      if constexpr (requires { block.has_plus_two(); }) {
        if (bits == 2 && block.has_plus_two()) bits = 4;
      }
    }
  });
  const Dims shape{matrix.rows, matrix.columns};
  if (auto fewest =
          bits == 2 ? fewest_scales(scales.values, shape, Block::kWeights) : std::nullopt) {
    scales = std::move(*fewest);
  }
  const auto read_row = [matrix](int64_t row, int8_t* codes) {
    unpack_row<Block>(matrix, row, codes);
  };
  return {matrix.rows, matrix.columns, read_row, std::move(scales), bits};
}

// I2_S has one f32 scale, after all the codes. Its blocks run on from one row into the next.
struct I2s : Layout<128, 2> {
  void unpack(int8_t* codes) const {
    unpack_field<32, 2, 6>(qs, 1, codes);
    unpack_field<32, 2, 4>(qs, 1, codes + 32);
    unpack_field<32, 2, 2>(qs, 1, codes + 64);
    unpack_field<32, 2, 0>(qs, 1, codes + 96);
  }

  uint8_t qs[32];
};

void unpack_i2s_row(const BlockMatrix& matrix, int64_t row, int8_t* codes) {
  for (int64_t at = row * matrix.columns, end = at + matrix.columns; at < end;) {
    const auto block = load<I2s>(matrix.data, at / I2s::kWeights);
    const int64_t skipped = at % I2s::kWeights;
    const int64_t count = std::min(I2s::kWeights - skipped, end - at);
    if (count == I2s::kWeights) {
      block.unpack(codes);
    } else {
      int8_t whole[I2s::kWeights];
      block.unpack(whole);
      std::copy_n(whole + skipped, count, codes);
    }
    codes += count;
    at += count;
  }
}

CodeMatrix read_i2s(const std::string& what, const BlockMatrix& matrix) {
  const auto scale = load<float>(matrix.data + matrix.rows * matrix.columns / 4);
  if (!std::isfinite(scale)) fail(what, " has a scale that is NaN or infinite");
  const auto read_row = [what, matrix](int64_t row, int8_t* codes) {
    unpack_i2s_row(matrix, row, codes);
    uint8_t largest = 0;
    for (int64_t column = 0, columns = matrix.columns; column < columns; ++column) {
      largest = std::max(largest, static_cast<uint8_t>(codes[column] + 1));
    }
    if (largest > 2) {
      fail(what, " holds the invalid 2-bit code 3 at [", row, ", ",
           std::find(codes, codes + matrix.columns, 2) - codes, "]");
    }
  };
  return {matrix.rows, matrix.columns, read_row, {{}, {scale}}};
}

template <class Block, int kBytes>
constexpr BlockType type_of(const char* name, uint32_t id) {
  static_assert(sizeof(Block) == kBytes);
  return {name, id, Block::kWeights, kBytes, Block::kBits, read_blocks<Block>};
}

constexpr std::array kTypes{
    type_of<Q4Zero, 18>("Q4_0", 2),
    type_of<Q4One, 20>("Q4_1", 3),
    type_of<Q5Zero, 22>("Q5_0", 6),
    type_of<Q5One, 24>("Q5_1", 7),
    type_of<Q8Zero, 34>("Q8_0", 8),
    type_of<Q4K, 144>("Q4_K", 12),
    type_of<Q5K, 176>("Q5_K", 13),
    type_of<Q6K, 210>("Q6_K", 14),
    type_of<Tq1, 54>("TQ1_0", 34),
    type_of<Tq2, 66>("TQ2_0", 35),
    BlockType{"I2_S", kI2sId, I2s::kWeights, sizeof(I2s), I2s::kBits, read_i2s,
              /*blocks_cross_rows=*/true, /*trailing_bytes=*/32},
    type_of<Q1, 18>("Q1_0", 41),
    type_of<Q2<64>, 18>("Q2_0", kQ2Id),
    type_of<Q2<128>, 34>("PQ2_0", 142)};

constexpr BlockType kOlderQ2 = type_of<Q2<128>, 34>("Q2_0", kQ2Id);

}  // namespace

const BlockType& older_q2_type() { return kOlderQ2; }

const BlockType* find_block_type(uint32_t id) {
  const auto* found = std::ranges::find(kTypes, id, &BlockType::id);
  return found == kTypes.end() ? nullptr : found;
}

}  // namespace trine
