// Vectors for the engine. Each function gives the same bits in every instruction set.
#pragma once

#include "engine/vector/kernels.h"
#include "simd/vector.h"

namespace mxops::engine {

using Reals = Vec<float>;
using Shorts = Vec<int16_t>;
using Ints = Vec<int32_t>;
using Words = Vec<uint32_t>;  // Sums, which may wrap around on their way.

constexpr int64_t kWidth = kLanes<float>;
constexpr int kRegisters = kVectorBytes == 64 ? 32 : 16;
constexpr int64_t kSumsBytes = int64_t{kPanelVectors} * kVectorBytes;  // Of a pixel.

template <class Body, int64_t... Index>
void repeat(const Body& body, std::integer_sequence<int64_t, Index...> /*indices*/) {
  (body(Index), ...);
}

// With no loop, the compiler sees early enough that arrays can live in registers.
template <int Count, class Body>
void repeat(const Body& body) {
  repeat(body, std::make_integer_sequence<int64_t, Count>{});
}

template <class V>
V read(const void* from) {
  V value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class V>
void write(void* to, V value) {
  std::memcpy(to, &value, sizeof value);
}

inline Reals to_reals(Ints values) { return __builtin_convertvector(values, Reals); }

// Both give `b` if either is NaN.
inline Reals larger(Reals a, Reals b) { return extreme<true>(a, b); }
inline Reals smaller(Reals a, Reals b) { return extreme<false>(a, b); }

// Ties go to even. For sizes below 2^22.
inline Reals round_small(Reals x) {
  constexpr float kWithoutFraction = 0x1.8p23F;
  return x + kWithoutFraction - kWithoutFraction;
}

// Ties go to even. NaN, and what is far below 0, give a number that is far below 0.
inline Ints to_nearest(Reals x) {
#ifdef __AVX512F__
  return bit_cast<Ints>(_mm512_maskz_cvtps_epi32(0xffff, x));
#elif defined(__AVX2__)
  return bit_cast<Ints>(_mm256_cvtps_epi32(x));
#else
  return __builtin_convertvector(round_small(larger(x, splat(-0x1p21F))), Ints);
#endif
}

// a * b + c, in one rounding.
inline Reals fused(Reals a, Reals b, Reals c) {
#ifdef __FMA__
  return multiply_add(a, b, c);
#else
  // In doubles, with the sum rounded to odd, so that the second rounding does no harm.
  using Doubles = Vec<double, 2>;
  using Longs = Vec<int64_t, 2>;
  const auto half = [&](int i) {
    const Doubles product = Doubles{a[i], a[i + 1]} * Doubles{b[i], b[i + 1]};
    const Doubles term{c[i], c[i + 1]};
    const Doubles sum = product + term;
    const Doubles part = sum - product;
    const Doubles error = (product - (sum - part)) + (term - part);
    const Longs too_large = error * sum < 0;
    return bit_cast<Doubles>((bit_cast<Longs>(sum) + too_large) | ((error * error > 0) & 1));
  };
  const Doubles low = half(0);
  const Doubles high = half(2);
  return __builtin_convertvector((Vec<double, 4>{low[0], low[1], high[0], high[1]}), Reals);
#endif
}

inline Ints read_codes(const uint8_t* from) {
#ifdef __AVX512F__
  return bit_cast<Ints>(_mm512_maskz_cvtepu8_epi32(0xffff, read<__m128i>(from)));
#elif defined(__AVX2__)
  return bit_cast<Ints>(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(read<int64_t>(from))));
#else
  return Ints{from[0], from[1], from[2], from[3]};
#endif
}

// Of floats or bytes.
inline Reals read_levels(Storage storage, const uint8_t* from, const int32_t* zero) {
  if (storage == Storage::kFloats) return read<Reals>(from);
  return to_reals(read_codes(from) - read<Ints>(zero));
}

// Two vectors in 16 bits, which saturate. Only `narrowed` knows their order.
inline Shorts halved(Ints a, Ints b) {
#ifdef __AVX512F__
  return bit_cast<Shorts>(_mm512_packs_epi32(bit_cast<__m512i>(a), bit_cast<__m512i>(b)));
#elif defined(__AVX2__)
  return bit_cast<Shorts>(_mm256_packs_epi32(bit_cast<__m256i>(a), bit_cast<__m256i>(b)));
#else
  const auto half = [](Ints x) {
    return __builtin_convertvector(x > INT16_MIN ? x : INT16_MIN, Vec<int16_t, kWidth>);
  };
  return bit_cast<Shorts>(std::array{half(a), half(b)});
#endif
}

// The bytes of four halved vectors, with 0 for what is below it.
inline Words narrowed(Shorts a, Shorts b) {
#ifdef __AVX512F__
  const __m512i order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
  const __m512i bytes = _mm512_packus_epi16(bit_cast<__m512i>(a), bit_cast<__m512i>(b));
  return bit_cast<Words>(_mm512_maskz_permutexvar_epi32(0xffff, order, bytes));
#elif defined(__AVX2__)
  const __m256i bytes = _mm256_packus_epi16(bit_cast<__m256i>(a), bit_cast<__m256i>(b));
  return bit_cast<Words>(
      _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
#else
  const auto half = [](Shorts x) {
    return __builtin_convertvector(x > 0 ? x : 0, Vec<uint8_t, 2 * kWidth>);
  };
  return bit_cast<Words>(std::array{half(a), half(b)});
#endif
}

// Gives some pixels their parts of the narrowed bytes. A single vector may have fewer lanes.
template <int Vectors, int Count>
void write_codes(uint8_t* to, int64_t pitch, Words bytes, int lanes) {
  using Part = Vec<uint8_t, Vectors * kWidth>;
  const auto parts = bit_cast<std::array<Part, 4 / Vectors>>(bytes);
  if (Vectors > 1 || lanes == kWidth) {
    repeat<Count>([&](int64_t p) { write(to + p * pitch, parts[p]); });
    return;
  }
  repeat<Count>([&](int64_t p) {
#ifdef __AVX512F__
    _mm_mask_storeu_epi8(to + p * pitch, (1U << lanes) - 1, read<__m128i>(&parts[p]));
#else
    for (int lane = 0; lane < lanes; ++lane) to[p * pitch + lane] = parts[p][lane];
#endif
  });
}

inline void write_reals(uint8_t* to, Reals values, int lanes) {
#ifdef __AVX512F__
  _mm512_mask_storeu_ps(to, (1U << lanes) - 1, values);
#else
  if (lanes == kWidth) {
    write(to, values);
  } else {
    std::memcpy(to, bit_cast<std::array<float, kWidth>>(values).data(), lanes * sizeof(float));
  }
#endif
}

// A bit for each lane in which `x` reaches the threshold.
inline void write_bits(uint8_t* to, Reals x, Reals threshold) {
#ifdef __AVX512F__
  write(to, _mm512_cmp_ps_mask(x, threshold, _CMP_GE_OQ));
#elif defined(__AVX2__)
  *to = _mm256_movemask_ps(_mm256_cmp_ps(x, threshold, _CMP_GE_OQ));
#else
  *to = (x >= threshold)[0];
  __builtin_trap();  // Four lanes would not fill a byte, so no tensor holds bits.
#endif
}

}  // namespace mxops::engine
