// The ways to multiply a word of a window by a vector of filters' words. All that is particular to
// an instruction set is here.
//
// add() accumulates in lanes that may be narrower than a word, for at most kMostSteps steps or what
// the product says, and widen() then gives a sum for each filter.
#pragma once

#include "packed/layer.h"
#include "simd/shuffle.h"

namespace mxops::packed {

using Bytes = Vec<uint8_t>;
using Shorts = Vec<int16_t>;

#if defined(__AVX512VNNI__) && defined(__AVX512VPOPCNTDQ__)
constexpr bool kHasIntegerProducts = true;
#else
constexpr bool kHasIntegerProducts = false;
#endif

constexpr bool kHas32Registers = kVectorBytes == 64;

// A tile of sums stays in registers: so many vectors of filters, at so many pixels.
constexpr int kTileVectors = 2;
constexpr int kTileFilters = kTileVectors * kWidth;
constexpr int kTilePixels = kHas32Registers ? 7 : 4;

// So many words of a tile's filters fit in the first-level cache, beside the windows.
constexpr int kMostSteps = 160;

// The sum of two products of 16-bit integers in each word.
inline Words multiply_pairs(Shorts a, Shorts b) {
#ifdef __AVX512F__
  return bit_cast<Words>(_mm512_madd_epi16(bit_cast<__m512i>(a), bit_cast<__m512i>(b)));
#elif defined(__AVX2__)
  return bit_cast<Words>(_mm256_madd_epi16(bit_cast<__m256i>(a), bit_cast<__m256i>(b)));
#elif defined(__SSE2__)
  return bit_cast<Words>(_mm_madd_epi16(bit_cast<__m128i>(a), bit_cast<__m128i>(b)));
#else
  const auto high = [](auto v) { return bit_cast<Vec<int32_t>>(v) >> 16; };
  const auto low = [&](Shorts v) { return high(bit_cast<Words>(v) << 16); };
  return bit_cast<Words>(low(a) * low(b) + high(a) * high(b));
#endif
}

// Four unsigned bytes by four signed ones.
struct ByteProduct {
  static constexpr int kChannels = kWordBytes;
  static constexpr int kPixels = kTilePixels;
  using Sums = Words;

  static int most_steps(const Layer& /*layer*/) { return kMostSteps; }

  static Words add(Words sums, Words codes, Words levels) {
#ifdef __AVX512VNNI__
    // With the intrinsic, GCC copies every sum to another register and back.
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(codes), "v"(levels));
    return sums;
#else
    const auto a = bit_cast<Vec<uint16_t>>(codes);
    const auto even = bit_cast<Shorts>(bit_cast<Vec<uint16_t>>(levels) << 8) >> 8;
    return sums + (multiply_pairs(bit_cast<Shorts>(a & 0xff), even) +
                   multiply_pairs(bit_cast<Shorts>(a >> 8), bit_cast<Shorts>(levels) >> 8));
#endif
  }

  static Words widen(Words sums) { return sums; }
};

#if defined(__AVX2__) && !defined(__AVX512VNNI__)
// The same in half the instructions, for as long as the sums fit in 16 bits.
struct ShortProduct {
  static constexpr int kChannels = kWordBytes;
  static constexpr int kPixels = kHas32Registers ? 7 : 5;
  using Sums = Shorts;

  static int most_steps(const Layer& layer) {
    const int pair = 2 * layer.input.quantizer.top_code() * layer.weights.largest_level();
    return std::min(kMostSteps, std::numeric_limits<int16_t>::max() / pair);
  }

  static Shorts add(Shorts sums, Words codes, Words levels) {
#ifdef __AVX512F__
    const auto pairs = _mm512_maddubs_epi16(bit_cast<__m512i>(codes), bit_cast<__m512i>(levels));
#else
    const auto pairs = _mm256_maddubs_epi16(bit_cast<__m256i>(codes), bit_cast<__m256i>(levels));
#endif
    return sums + bit_cast<Shorts>(pairs);
  }

  static Words widen(Shorts sums) { return multiply_pairs(sums, Shorts{} + 1); }
};
#else
using ShortProduct = ByteProduct;
#endif

// The ones in each word, or else in each byte.
inline Words count_ones(Words bits) {
#ifdef __AVX512VPOPCNTDQ__
  return bit_cast<Words>(_mm512_popcnt_epi32(bit_cast<__m512i>(bits)));
#elif defined(__AVX2__)
  const auto in_nibble = [](Words nibbles) {
    constexpr int64_t kLow = 0x0302020102010100;
    constexpr int64_t kHigh = kLow + 0x0101010101010101;
#ifdef __AVX512F__
    const __m512i table{kLow, kHigh, kLow, kHigh, kLow, kHigh, kLow, kHigh};
    return bit_cast<Words>(_mm512_shuffle_epi8(table, bit_cast<__m512i>(nibbles & 0x0f0f0f0f)));
#else
    const __m256i table{kLow, kHigh, kLow, kHigh};
    return bit_cast<Words>(_mm256_shuffle_epi8(table, bit_cast<__m256i>(nibbles & 0x0f0f0f0f)));
#endif
  };
  return in_nibble(bits) + in_nibble(bits >> 4);
#else
  bits -= bits >> 1 & 0x55555555;
  bits = (bits & 0x33333333) + (bits >> 2 & 0x33333333);
  return (bits + (bits >> 4)) & 0x0f0f0f0f;
#endif
}

// A plane of 32 codes by a plane of 32 weights. Planes of odd levels stand for -1 and +1, and their
// product follows from the bits that differ. The others stand for 0 and 1.
template <bool Odd>
struct PlaneProduct {
  static constexpr int kChannels = kWordBits;
  static constexpr int kPixels = kTilePixels;
  using Sums = Words;

  static int most_steps(const Layer& /*layer*/) {
    return kHasIntegerProducts ? kMostSteps : std::numeric_limits<uint8_t>::max() / 8;
  }

  static Words add(Words sums, Words codes, Words weights) {
    return sums + count_ones(Odd ? codes ^ weights : codes & weights);
  }

  static Words widen(Words sums) {
    if constexpr (kHasIntegerProducts) return sums;
    return ByteProduct::add(Words{}, sums, splat(kLowBits));
  }
};

// Each pair of planes takes a pass. Beyond so many, bytes are faster.
constexpr int kMostPlanePairs = kHasIntegerProducts ? 4 : 1;

struct FloatProduct {
  static constexpr int kChannels = 1;
  static constexpr int kPixels = kHas32Registers ? 7 : 6;
  using Sums = Reals;

  static int most_steps(const Layer& /*layer*/) { return kMostSteps; }

  static Reals add(Reals sums, Words values, Words weights) {
    return multiply_add(bit_cast<Reals>(values), bit_cast<Reals>(weights), sums);
  }

  static Reals widen(Reals sums) { return sums; }
};

// Where a plane's word has the bit of one of its 32 channels. In this order, eight shifts and masks
// give eight words of four neighbouring channels.
template <class T>
T bit_of_channel(T channel) {
  return channel % 4 * 8 + channel / 4;
}

// Calls put(plane, word) for the lowest planes of 32 codes.
template <class Put>
void split_into_planes(const uint8_t* codes, int planes, Put put) {
#ifdef __AVX2__
  const auto natural = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(codes));
  constexpr int64_t kLow = 0x0d0905010c080400;
  constexpr int64_t kHigh = kLow + 0x0202020202020202;
  const __m256i ordered =
      _mm256_permutevar8x32_epi32(_mm256_shuffle_epi8(natural, __m256i{kLow, kHigh, kLow, kHigh}),
                                  _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
  for (int plane = 0; plane < planes; ++plane) {
    put(plane, _mm256_movemask_epi8(_mm256_slli_epi32(ordered, 7 - plane)));
  }
#else
  std::array<Word, kWordBits / kWordBytes> quads;
  std::memcpy(quads.data(), codes, sizeof quads);
  for (int plane = 0; plane < planes; ++plane) {
    Word word = 0;
    for (size_t i = 0; i < quads.size(); ++i) word |= (quads[i] >> plane & kLowBits) << i;
    put(plane, word);
  }
#endif
}

// GCC converts between bytes and words lane by lane, or in several steps.
inline Words load_codes(const uint8_t* from, int count) {
#ifdef __AVX512F__
  if (count == kWidth) {
    return bit_cast<Words>(_mm512_maskz_cvtepu8_epi32(
        0xffff, _mm_loadu_si128(reinterpret_cast<const __m128i*>(from))));
  }
#elif defined(__AVX2__)
  if (count == kWidth) return bit_cast<Words>(_mm256_cvtepu8_epi32(_mm_loadu_si64(from)));
#endif
  return load<Word>(from, count);
}

inline void store_codes(uint8_t* to, Words codes, int count) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  if (count == kWidth) {
    const auto words = bit_cast<__m256i>(codes);
    const __m128i shorts =
        _mm_packus_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
    _mm_storeu_si64(to, _mm_packus_epi16(shorts, shorts));
    return;
  }
#endif
  store(to, codes, count);
}

}  // namespace mxops::packed
