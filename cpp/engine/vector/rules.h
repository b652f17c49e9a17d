// How a word of the input meets a vector of weights, and how large a tile suits that.
#pragma once

#include "engine/vector/lanes.h"

namespace mxops::engine {

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
constexpr bool kHasDot = true;
#else
constexpr bool kHasDot = false;
#endif
#ifdef __AVX512VPOPCNTDQ__
constexpr bool kCountsBits = true;
#else
constexpr bool kCountsBits = false;
#endif
constexpr bool kHasPairs = kVectorBytes > 16;

#ifdef __AVX512F__
using Register = __m512i;
#define MXOPS_INTRINSIC(name, ...) _mm512_##name(__VA_ARGS__)
#elif defined(__AVX2__)
using Register = __m256i;
#define MXOPS_INTRINSIC(name, ...) _mm256_##name(__VA_ARGS__)
#elif defined(__SSE2__)
using Register = __m128i;
#define MXOPS_INTRINSIC(name, ...) _mm_##name(__VA_ARGS__)
#endif

// Two products of 16 bits in each lane.
inline Words pair_products(Shorts a, Shorts b) {
#ifdef __SSE2__
  return bit_cast<Words>(MXOPS_INTRINSIC(madd_epi16, bit_cast<Register>(a), bit_cast<Register>(b)));
#else
  const auto low = [](Shorts x) { return bit_cast<Ints>(bit_cast<Words>(x) << 16) >> 16; };
  const auto high = [](Shorts x) { return bit_cast<Ints>(x) >> 16; };
  return bit_cast<Words>(low(a) * low(b) + high(a) * high(b));
#endif
}

// Otherwise GCC regroups a tile's additions, and runs out of registers.
inline Words pinned(Words sum) {
#ifdef __SSE2__
  asm("" : "+v"(sum));
#endif
  return sum;
}

struct Widened {
  static constexpr int kVectors = kRegisters / 8;
  [[maybe_unused]] static constexpr int kPixels = 4;

  static Words operand(const uint8_t* word, int64_t /*vector*/) {
    return splat(read<uint32_t>(word));
  }

  static Words add(Words sum, Words codes, Words weights) {
    using Halves = Vec<uint16_t>;
    const auto even_codes = bit_cast<Shorts>(bit_cast<Halves>(codes) & 0xff);
    const auto odd_codes = bit_cast<Shorts>(bit_cast<Halves>(codes) >> 8);
    const Shorts even_weights = bit_cast<Shorts>(bit_cast<Halves>(weights) << 8) >> 8;
    return pinned(sum + pair_products(even_codes, even_weights) +
                  pair_products(odd_codes, bit_cast<Shorts>(weights) >> 8));
  }
};

struct Quads : Widened {
  static constexpr int kPixels = kHasDot || kRegisters == 32 ? 6 : 4;

  // In assembly, because GCC copies the sum around the intrinsic.
  static Words add(Words sum, Words codes, Words weights) {
#ifdef __AVX512VNNI__
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes), "v"(weights));
#elif defined(__AVXVNNI__)
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(codes), "x"(weights));
#elif defined(__AVX2__)
    const Register pairs =
        MXOPS_INTRINSIC(maddubs_epi16, bit_cast<Register>(codes), bit_cast<Register>(weights));
    sum = pinned(sum + pair_products(bit_cast<Shorts>(pairs), splat<int16_t>(1)));
#else
    sum = Widened::add(sum, codes, weights);
#endif
    return sum;
  }
};

struct Pairs : Quads {
  static Words add(Words sum, Words values, Words weights) {
#ifdef __AVX512VNNI__
    asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(values), "v"(weights));
#elif defined(__AVXVNNI__)
    asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(values), "x"(weights));
#else
    sum = pinned(sum + pair_products(bit_cast<Shorts>(values), bit_cast<Shorts>(weights)));
#endif
    return sum;
  }
};

// Vector v has weights only for byte v of each lane, so it sums the channels v, v + 4, and so on.
struct Lanes : Quads {
  static Words operand(const uint8_t* word, int64_t /*vector*/) { return read<Words>(word); }
};

struct Float : Widened {
  static constexpr int kPixels = kHasPairs ? 6 : 1;

  static Words add(Words sum, Words values, Words weights) {
    return pinned(bit_cast<Words>(
        fused(bit_cast<Reals>(values), bit_cast<Reals>(weights), bit_cast<Reals>(sum))));
  }
};

struct FloatLanes : Float {
  static constexpr int kVectors = 1;

  static Words operand(const uint8_t* word, int64_t vector) {
    return read<Words>(word + vector * kVectorBytes);
  }
};

}  // namespace mxops::engine
