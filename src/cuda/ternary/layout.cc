#include "cuda/ternary/layout.h"

namespace trine::cuda {
namespace {

// Calls body(index of a byte in the panel, index of the trit in its field 0).
template <class Body>
void for_each_byte(int64_t columns, Body body) {
  for (int64_t chunk = 0; chunk < columns; chunk += kChunkColumns) {
    for (int64_t lane = 0; lane < 32; ++lane) {
#pragma GCC unroll 16
      for (int64_t byte = 0; byte < 16; ++byte) {
        const int64_t column = chunk + byte / 4 * 32 + byte % 2 * 8 + lane % 4 * 2 + byte / 2 % 2;
        body(chunk * 4 + lane * 16 + byte, lane / 4 * columns + column);
      }
    }
  }
}

// From the trit in field 0 of a byte to the one in another field.
int64_t field_offset(int64_t field, int64_t columns) {
  return field % 2 * 8 * columns + field / 2 * 16;
}

}  // namespace

void pack_panel(const int8_t* trits, int64_t columns, uint8_t* panel) {
  for_each_byte(columns, [=](int64_t byte, int64_t first) {
    int fields = 0;
    for (int field = 0; field < 4; ++field) {
      fields |= (trits[first + field_offset(field, columns)] & 3) << (2 * field);
    }
    panel[byte] = static_cast<uint8_t>(fields);
  });
}

void unpack_panel(const uint8_t* panel, int64_t columns, int8_t* trits) {
  for_each_byte(columns, [=](int64_t byte, int64_t first) {
    for (int field = 0; field < 4; ++field) {
      const int code = panel[byte] >> (2 * field);
      trits[first + field_offset(field, columns)] = static_cast<int8_t>((code & 1) - (code & 2));
    }
  });
}

}  // namespace trine::cuda
