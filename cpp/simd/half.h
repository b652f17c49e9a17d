// IEEE binary16, which is stored but never computed in.
#pragma once

#include "simd/vector.h"

namespace mxops {

enum class Half : uint16_t {};

#ifdef __F16C__

template <int N>
Vec<float, N> half_to_float(Vec<uint16_t, N> bits) {
  if constexpr (N == 16) {
    return _mm512_maskz_cvtph_ps(0xffff, bit_cast<__m256i>(bits));
  } else if constexpr (N == 8) {
    return _mm256_cvtph_ps(bit_cast<__m128i>(bits));
  } else {
    return _mm_cvtph_ps(_mm_cvtsi64_si128(bit_cast<int64_t>(bits)));
  }
}

template <int N>
Vec<uint16_t, N> float_to_half(Vec<float, N> x) {
  using Bits = Vec<uint16_t, N>;
  if constexpr (N == 16) {
    return bit_cast<Bits>(_mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT));
  } else if constexpr (N == 8) {
    return bit_cast<Bits>(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
  } else {
    return bit_cast<Bits>(_mm_cvtsi128_si64(_mm_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)));
  }
}

#else

constexpr int kDroppedBits = 23 - 10;
constexpr int32_t kRebias = (127 - 15) << 23;
constexpr int32_t kHalfInfinity = 0x7c00;
constexpr int32_t kHalfNaN = 0x7e00;
constexpr int32_t kHalfSmallestNormal = 0x0400;

template <int N>
Vec<float, N> half_to_float(Vec<uint16_t, N> bits) {
  using Ints = Vec<int32_t, N>;
  using Floats = Vec<float, N>;
  const auto wide = __builtin_convertvector(bits, Ints);
  const Ints size = wide & 0x7fff;
  const Ints normal = (size << kDroppedBits) + kRebias;
  const auto subnormal = bit_cast<Ints>(__builtin_convertvector(size, Floats) * 0x1p-24F);
  Ints result = size < kHalfSmallestNormal ? subnormal : normal;
  result = size >= kHalfInfinity ? normal + kRebias : result;
  return bit_cast<Floats>(bit_cast<Unsigned<Ints>>(result) | bit_cast<Unsigned<Ints>>(wide ^ size)
                                                                 << 16);
}

template <int N>
Vec<uint16_t, N> float_to_half(Vec<float, N> x) {
  using Ints = Vec<int32_t, N>;
  const Ints size = bit_cast<Ints>(x) & 0x7fffffff;
  const auto magnitude = bit_cast<Vec<float, N>>(size);
  // Just under half a unit, plus the last kept bit, rounds ties to even.
  const Ints normal = (size - kRebias + 0xfff + (size >> kDroppedBits & 1)) >> kDroppedBits;
  // Floats near 0.5 are spaced as subnormal halves are, so the addition does the rounding.
  const Ints subnormal = bit_cast<Ints>(magnitude + 0.5F) - bit_cast<int32_t>(0.5F);
  Ints result = magnitude < 0x1p16F ? normal : splat<int32_t, N>(kHalfNaN);
  result = magnitude >= 0x1p16F ? splat<int32_t, N>(kHalfInfinity) : result;
  result = magnitude < 0x1p-14F ? subnormal : result;
  return __builtin_convertvector(result | (bit_cast<Ints>(x) >> 16 & 0x8000), Vec<uint16_t, N>);
}

#endif

}  // namespace mxops
