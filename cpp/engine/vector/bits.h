// The tile for inputs and weights of one bit.
#pragma once

#include "engine/vector/tile.h"
#include "simd/shuffle.h"

namespace mxops::engine {

#ifdef __AVX2__
struct Signs {
  static constexpr int kVectors = 2;
  static constexpr int kPixels = kRegisters == 32 ? 4 : 2;
};

inline Words count_bits(Words bits) {
#ifdef __AVX512VPOPCNTDQ__
  return bit_cast<Words>(_mm512_popcnt_epi32(bit_cast<Register>(bits)));
#else
  using Octets = Vec<uint8_t>;
  const Octets nibbles = lane_numbers<Octets>() & 15;
  const Octets counts = nibbles - (nibbles >> 1) - (nibbles >> 2) - (nibbles >> 3);
  const auto look_up = [&](Words indices) {
    return bit_cast<Words>(MXOPS_INTRINSIC(shuffle_epi8, bit_cast<Register>(counts),
                                           bit_cast<Register>(indices & 0x0f0f0f0f)));
  };
  return Quads::add(Words{}, look_up(bits) + look_up(bits >> 4), splat(0x01010101U));
#endif
}

// Adds the bits in which two words differ from their weights to `ones`, and gives the carry.
inline Words carry_of(Words& ones, Words first, Words first_weights, Words second,
                      Words second_weights) {
#ifdef __AVX512F__
  const auto all = [](Words x) { return bit_cast<Register>(x); };
  const Register between =
      _mm512_ternarylogic_epi32(all(first), all(ones), all(first_weights), 0x96);
  const Register after = _mm512_ternarylogic_epi32(all(second), between, all(second_weights), 0x96);
  const Register carry = _mm512_ternarylogic_epi32(all(ones), between, after, 0x74);
  ones = bit_cast<Words>(after);
  return bit_cast<Words>(carry);
#else
  const Words between = ones ^ first ^ first_weights;
  const Words after = between ^ second ^ second_weights;
  const Words carry = (between & ~after) | (ones & ~between);
  ones = after;
  return carry;
#endif
}

#ifdef __AVX512VPOPCNTDQ__
// clang-format off
// The same, from the register `before` to `after`, and the carries are counted.
#define MXOPS_ADD_TWO(before, after, between, one, other, twos)        \
  "vpternlogd $0x96, %[" #one "], %[" #before "], %[" #between "]\n"   \
  "vpternlogd $0x96, %[" #other "], %[" #between "], %[" #after "]\n"  \
  "vpternlogd $0x74, %[" #after "], %[" #between "], %[" #before "]\n" \
  "vpopcntd %[" #before "], %[" #before "]\n"                          \
  "vpaddd %[" #before "], %[" #twos "], %[" #twos "]\n"
// Two words of the input, once for each vector.
#define MXOPS_LOAD_TWO(one, other, to, also)              \
  "vpbroadcastd (%[corner], %[" #one "]), %[word]\n"      \
  "vpbroadcastd (%[corner], %[" #other "]), %[" #to "]\n" \
  "vmovdqa32 %[word], %[copy]\n"                          \
  "vmovdqa32 %[" #to "], %[" #also "]\n"
// clang-format on

// For two vectors, whose weights alternate. Each instruction overwrites an operand, for which GCC
// would make three times the copies. Here `ones` goes from a and b to c and d, and back.
inline void add_four_words(std::array<Words, 2>& ones, std::array<Words, 2>& twos,
                           const uint8_t* corner, const std::array<int64_t, 4>& offsets,
                           const std::array<Words, 8>& weights) {
  // NOLINTBEGIN(misc-const-correctness): it cannot see into the assembly
  Words a = ones[0];
  Words b = ones[1];
  Words a_twos = twos[0];
  Words b_twos = twos[1];
  // NOLINTEND(misc-const-correctness)
  Words c;
  Words d;
  Words word;
  Words copy;
  // clang-format off
  asm(MXOPS_LOAD_TWO(o0, o1, c, d)
      MXOPS_ADD_TWO(a, c, word, w0, w2, a_twos)
      MXOPS_ADD_TWO(b, d, copy, w1, w3, b_twos)
      MXOPS_LOAD_TWO(o2, o3, a, b)
      MXOPS_ADD_TWO(c, a, word, w4, w6, a_twos)
      MXOPS_ADD_TWO(d, b, copy, w5, w7, b_twos)
      : [a] "+&v"(a), [b] "+&v"(b), [a_twos] "+&v"(a_twos), [b_twos] "+&v"(b_twos),
        [c] "=&v"(c), [d] "=&v"(d), [word] "=&v"(word), [copy] "=&v"(copy)
      : [corner] "r"(corner),
        [o0] "r"(offsets[0]), [o1] "r"(offsets[1]), [o2] "r"(offsets[2]), [o3] "r"(offsets[3]),
        [w0] "v"(weights[0]), [w1] "v"(weights[1]), [w2] "v"(weights[2]), [w3] "v"(weights[3]),
        [w4] "v"(weights[4]), [w5] "v"(weights[5]), [w6] "v"(weights[6]), [w7] "v"(weights[7]));
  // clang-format on
  ones[0] = a;
  ones[1] = b;
  twos[0] = a_twos;
  twos[1] = b_twos;
}
#endif

// A carry-save adder needs one population count for two words.
template <int Count, int Vectors>
void multiply_tile(Strip strip, const uint8_t* const* all_corners, Pixels to, Ahead& ahead,
                   Signs /*rule*/) {
  using Ours = Tile<Count, Vectors>;
  const auto corners = Ours::first_of(all_corners);
  typename Ours::Sums ones;
  typename Ours::Sums twos;
  const int64_t pitch = strip.pitch();
  const uint8_t* weights = strip.weights();
  const int32_t* offset = strip.panel->offsets;
  const int32_t* end = offset + strip.panel->runs->end;  // It has one run.
  const auto word = [&](int64_t p, int i) { return splat(read<uint32_t>(corners[p] + offset[i])); };
  const auto weight = [&](int64_t v, int64_t i) {
    return read<Words>(weights + i * pitch + v * kVectorBytes);
  };
  const int64_t first_words = 2 - ((end - offset) & 1);
  Ours::each([&](int64_t p, int64_t v) {
    ones[p][v] = word(p, 0) ^ weight(v, 0);
    twos[p][v] = Words{};
  });
  if (first_words == 2) {
    Ours::each([&](int64_t p, int64_t v) {
      const Words both = ones[p][v] ^ word(p, 1) ^ weight(v, 1);
      twos[p][v] = count_bits(ones[p][v] & ~both);
      ones[p][v] = both;
    });
  }
  weights += first_words * pitch;
  offset += first_words;
#ifdef __AVX512VPOPCNTDQ__
  if constexpr (Vectors == 2) {
    for (; offset + 2 < end; offset += 4) {
      fetch(ahead);
      std::array<Words, 8> all;
      repeat<4>([&](int64_t i) {
        all[2 * i] = weight(0, 0);
        all[2 * i + 1] = weight(1, 0);
        weights += pitch;
        asm("" : "+r"(weights));  // Or each multiple of the pitch would take a register.
      });
      const std::array<int64_t, 4> places{offset[0], offset[1], offset[2], offset[3]};
      repeat<Count>([&](int64_t p) { add_four_words(ones[p], twos[p], corners[p], places, all); });
    }
  }
#endif
  for (; offset < end; offset += 2, weights += 2 * pitch) {
    fetch(ahead);
    Ours::each([&](int64_t p, int64_t v) {
      const Words carry = carry_of(ones[p][v], word(p, 0), weight(v, 0), word(p, 1), weight(v, 1));
      twos[p][v] = pinned(twos[p][v] + count_bits(carry));
    });
  }
  Ours::each([&](int64_t p, int64_t v) { twos[p][v] += twos[p][v] + count_bits(ones[p][v]); });
  if (strip.panel->doublings != 0)
    Ours::each([&](int64_t p, int64_t v) { twos[p][v] += twos[p][v]; });
  Ours::each([&](int64_t p, int64_t v) { twos[p][v] = strip.start(v) - twos[p][v]; });
  Ours::put(twos, strip, to);
}
#endif

}  // namespace mxops::engine
