// Vector types and lane-wise helpers. The compiler flags of a build choose the width.
#pragma once

#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#ifdef __AVX2__
#include <immintrin.h>
#elif defined(__SSE2__)
#include <emmintrin.h>  // A small part of the other, which is slow to read.
#endif

namespace mxops {

#ifdef __AVX512F__
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);

template <class T, int N>
struct VectorOf {
  using Type [[gnu::vector_size(N * sizeof(T))]] = T;
};

template <class T, int N = kLanes<T>>
using Vec = typename VectorOf<T, N>::Type;

template <class V>
using Lane = std::decay_t<decltype(std::declval<V>()[0])>;

template <class V>
constexpr int kLanesOf = sizeof(V) / sizeof(Lane<V>);

// The unsigned integer of T's size.
template <class T>
using Bits =
    std::conditional_t<sizeof(T) <= 2, std::conditional_t<sizeof(T) == 1, uint8_t, uint16_t>,
                       std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>>;

// The signed and the unsigned integer vector with the lanes of V.
template <class V>
using Signed = Vec<std::make_signed_t<Bits<Lane<V>>>, kLanesOf<V>>;
template <class V>
using Unsigned = Vec<Bits<Lane<V>>, kLanesOf<V>>;

template <class To, class From>
To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

template <class T, int N = kLanes<T>>
Vec<T, N> splat(T value) {
  return value - Vec<T, N>{};  // Subtracting keeps the sign of a zero.
}

template <class V, int... I>
V lane_numbers(std::integer_sequence<int, I...> /*lanes*/) {
  return V{I...};
}

template <class V>
V lane_numbers() {
  return lane_numbers<V>(std::make_integer_sequence<int, kLanesOf<V>>{});
}

// The first `count` lanes of `v`, then `rest`.
template <class V>
V first_lanes(V v, int count, V rest) {
  return lane_numbers<Signed<V>>() < count ? v : rest;
}

// Integers wrap around, as they do in NumPy.
template <class V>
V add(V a, V b) {
  if constexpr (std::is_integral_v<Lane<V>>) {
    return bit_cast<V>(bit_cast<Unsigned<V>>(a) + bit_cast<Unsigned<V>>(b));
  } else {
    return a + b;
  }
}

// The larger or the smaller, and b if either is NaN. GCC takes two instructions where x86 has one.
template <bool Larger, class V>
V extreme(V a, V b) {
  if constexpr (std::is_same_v<V, Vec<float>>) {
#ifdef __AVX512F__
    return Larger ? _mm512_maskz_max_ps(0xffff, a, b) : _mm512_maskz_min_ps(0xffff, a, b);
#elif defined(__AVX2__)
    return Larger ? _mm256_max_ps(a, b) : _mm256_min_ps(a, b);
#elif defined(__SSE2__)
    return Larger ? _mm_max_ps(a, b) : _mm_min_ps(a, b);
#endif
  }
  const auto is_first = Larger ? a > b : a < b;
  return is_first ? a : b;
}

// NaN if either is NaN.
template <class V>
V maximum(V a, V b) {
  return b == b ? extreme<true>(b, a) : b;  // NOLINT(misc-redundant-expression): false for NaN
}

// NaN stays NaN.
template <class V>
V clamp(V x, Lane<V> low, Lane<V> high) {
  return extreme<false>(splat(high), extreme<true>(splat(low), x));
}

// a * b + c, in one rounding where the instruction set can.
template <class V>
V multiply_add(V a, V b, V c) {
  [[maybe_unused]] constexpr bool kSingle = std::is_same_v<Lane<V>, float>;
#ifdef __AVX512F__
  if constexpr (kSingle) {
    return _mm512_fmadd_ps(a, b, c);
  } else {
    return _mm512_fmadd_pd(a, b, c);
  }
#elif defined(__AVX2__)
  if constexpr (kSingle) {
    return _mm256_fmadd_ps(a, b, c);
  } else {
    return _mm256_fmadd_pd(a, b, c);
  }
#else
  return a * b + c;
#endif
}

}  // namespace mxops
