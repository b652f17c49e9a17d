// The tile for inputs and weights of one bit.
//
// A sum follows from the number of bits that differ from their weights. One population count does
// for two words of those, x and y. Let A tell where the two words of the input differ from each
// other, and W where their weights do. Then, bit by bit,
//
//   x + y = 2 * (A == W ? x : W) + A - W.
//
// The count of A is the same for all filters, and that of W for all pixels.
#pragma once

#include "engine/vector/tile.h"

namespace mxops::engine {

// Adds `factor` for each bit that is set. That is a signed byte, four times in each lane.
inline Words add_bits(Words sum, Words bits, Words factor) {
#ifdef __AVX512VPOPCNTDQ__
  return Quads::add(sum, bit_cast<Words>(_mm512_popcnt_epi32(bit_cast<Register>(bits))), factor);
#elif defined(__AVX2__)
  using Octets = Vec<uint8_t>;
  const Octets nibbles = lane_numbers<Octets>() & 15;
  const Octets counts = nibbles - (nibbles >> 1) - (nibbles >> 2) - (nibbles >> 3);
  const auto look_up = [&](Words indices) {
    return bit_cast<Words>(MXOPS_INTRINSIC(shuffle_epi8, bit_cast<Register>(counts),
                                           bit_cast<Register>(indices & 0x0f0f0f0f)));
  };
  return Quads::add(sum, look_up(bits) + look_up(bits >> 4), factor);
#else
  for (int lane = 0; lane < kWidth; ++lane) bits[lane] = __builtin_popcount(bits[lane]);
  return Quads::add(sum, bits, factor);
#endif
}

inline Words factor_of(int factor) { return bit_cast<Words>(splat(static_cast<int8_t>(factor))); }

struct Signs {
  static constexpr int kVectors = kRegisters / 8;
  static constexpr int kPixels = kCountsBits ? 5 : 3;
};

// A == W ? x : W
inline Words half_of_pair(Words x, Words changes, Words weight_changes) {
#ifdef __AVX512F__
  // In assembly, because GCC copies an operand around the intrinsic.
  asm("vpternlogd $0xb2, %2, %1, %0" : "+v"(x) : "v"(changes), "v"(weight_changes));
  return x;
#else
  return x ^ ((changes ^ weight_changes) & (x ^ weight_changes));
#endif
}

template <int Count, int Vectors>
void multiply_tile(Strip strip, const uint8_t* const* all_corners, Pixels to, Ahead& ahead,
                   Signs /*rule*/) {
  using Ours = Tile<Count, Vectors>;
  const Panel& panel = *strip.panel;
  const auto corners = Ours::first_of(all_corners);
  typename Ours::Sums sums;
  Ours::each([&](int64_t p, int64_t v) {
    sums[p][v] = strip.start(v) + splat(read<uint32_t>(corners[p] + panel.to_count));
  });
  const Words factor = factor_of(-2 * panel.upper_code);
  const int64_t pitch = 2 * strip.pitch();
  const uint8_t* weights = panel.weights + 2 * strip.vector * kVectorBytes;
  const int32_t* offset = panel.offsets;
  const int32_t* end = offset + panel.runs->end;  // It has one run.
  do {
    std::array<Words, size_t{2} * Vectors> row;
    repeat<2 * Vectors>(
        [&](int64_t i) { row[i] = pinned(read<Words>(weights + i * kVectorBytes)); });
    fetch(ahead);
    repeat<Count>([&](int64_t p) {
      const auto pair = [&](int64_t i) {
        return pinned(splat(read<uint32_t>(corners[p] + *offset + i * kWordBytes)));
      };
      const Words first = pair(0);
      const Words changes = pair(1);
      repeat<Vectors>([&](int64_t v) {
        const Words half = half_of_pair(first ^ row[2 * v], changes, row[2 * v + 1]);
        sums[p][v] = add_bits(sums[p][v], half, factor);
      });
    });
    weights += pitch;
  } while (++offset < end);
  Ours::put(sums, strip, to);
}

}  // namespace mxops::engine
