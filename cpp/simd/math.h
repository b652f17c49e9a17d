// Functions of float and double vectors. NaN gives NaN in all of them.
#pragma once

#include "simd/vector.h"

namespace mxops {

template <class T>
constexpr int kFractionBits = std::numeric_limits<T>::digits - 1;

// From here on, every T is a whole number.
template <class T>
constexpr T kFirstWithoutFraction = static_cast<T>(1ULL << kFractionBits<T>);

template <class V>
Unsigned<V> sign_bit(V x) {
  return bit_cast<Unsigned<V>>(x) & bit_cast<Unsigned<V>>(-V{});
}

template <class V>
V abs(V x) {
  return bit_cast<V>(bit_cast<Unsigned<V>>(x) ^ sign_bit(x));
}

template <class V>
V with_sign_of(V magnitude, V x) {
  return bit_cast<V>(bit_cast<Unsigned<V>>(magnitude) | sign_bit(x));
}

// 1 or -1. Zeros count as positive.
template <class V>
V binary_sign(V x) {
  const V one = splat(Lane<V>{1});
  const V negative_or_nan = x < 0 ? -one : x;
  return x >= 0 ? one : negative_or_nan;
}

// Exact for 0 <= x <= kFirstWithoutFraction: the addition pushes the fraction out.
template <class V>
V round_small(V x) {
  constexpr auto kShift = kFirstWithoutFraction<Lane<V>>;
  return (x + kShift) - kShift;
}

// The same for either sign, up to half as far.
template <class V>
V round_signed_small(V x) {
  constexpr auto kShift = kFirstWithoutFraction<Lane<V>> * Lane<V>{1.5};
  return (x + kShift) - kShift;
}

// Exact.
template <class V>
V round_ties_even(V x) {
  if constexpr (std::is_same_v<Lane<V>, float>) {
#ifdef __AVX512F__
    return _mm512_maskz_roundscale_ps(0xffff, x, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__AVX2__)
    return _mm256_round_ps(x, _MM_FROUND_TO_NEAREST_INT);
#endif
  }
  const V size = abs(x);
  return size < kFirstWithoutFraction<Lane<V>> ? with_sign_of(round_small(size), x) : x;
}

// Exact.
template <class V>
V round_ties_away(V x) {
  const V size = abs(x);
  const V even = round_ties_even(size);
  return with_sign_of(size - even == Lane<V>{0.5} ? even + 1 : even, x);
}

constexpr double factorial(int n) {
  double product = 1;
  for (; n > 1; --n) product *= n;
  return product;
}

// 1/K! + r/(K+1)! + ... up to 1/Last!. Taking the terms in pairs halves the chain of dependencies.
template <int K, int Last, class V>
V exponential_series(V r) {
  constexpr auto kEven = static_cast<Lane<V>>(1 / factorial(K));
  constexpr auto kOdd = static_cast<Lane<V>>(1 / factorial(K + 1));
  const V pair = multiply_add(r, splat(kOdd), splat(kEven));
  if constexpr (K + 1 == Last) {
    return pair;
  } else {
    return multiply_add(exponential_series<K + 2, Last>(r), r * r, pair);
  }
}

template <class T>
constexpr T kExponentBias = std::numeric_limits<T>::max_exponent - 1;

constexpr long double kLn2 = 0.693147180559945309417232121458L;
template <class T>
constexpr T kLn2High = 0x1.62e4p-1;  // So short that an exponent times it is exact.
template <class T>
constexpr T kLn2Low = static_cast<T>(kLn2 - kLn2High<T>);

// Adding it rounds to a whole number k, and leaves k plus the exponent bias in the low bits.
template <class T>
constexpr T kExponentShift = kFirstWithoutFraction<T> * T{1.5} + kExponentBias<T>;

// 2^k from k + kExponentShift, if that is a normal number.
template <class V>
V power_of_two(V shifted) {
  return bit_cast<V>(bit_cast<Unsigned<V>>(shifted) << kFractionBits<Lane<V>>);
}

// e^x = 2^k (1 + small), where k is whole.
template <class V>
struct Exponential {
  V shifted;  // k + kExponentShift
  V small;
};

template <class V>
Exponential<V> reduce_exponential(V x) {
  using T = Lane<V>;
  constexpr int kDegree = std::is_same_v<T, float> ? 7 : 13;
  const V shifted = multiply_add(x, splat(static_cast<T>(1 / kLn2)), splat(kExponentShift<T>));
  const V k = shifted - kExponentShift<T>;
  const V r = multiply_add(k, splat(-kLn2Low<T>), multiply_add(k, splat(-kLn2High<T>), x));
  return {shifted, multiply_add(exponential_series<2, kDegree>(r), r * r, r)};
}

// e^x - 1 for |x| <= 40.
template <class V>
V moderate_expm1(V x) {
  const auto [shifted, small] = reduce_exponential(x);
  const V power = power_of_two(shifted);
  return multiply_add(power, small, power - 1);
}

// Within 3 ULP everywhere, odd, and never beyond +-1.
template <class V>
V tanh(V x) {
  constexpr Lane<V> kSaturated = 20;
  const V capped = extreme<false>(splat(kSaturated), abs(x));
  const V grown = moderate_expm1(capped + capped);
  return with_sign_of(grown / (grown + 2), x);
}

// Enough for float16, to which each result rounds correctly, in half the instructions: a minimax
// fit, up to where that rounds to 1.
template <class V>
V tanh_for_half(V x) {
  const V capped = clamp(x, -4.6F, 4.6F);
  const V square = capped * capped;
  const auto cubic = [&](float first, float second, float third) {
    const V rest = multiply_add(square, splat(third), splat(second));
    return multiply_add(square, multiply_add(square, rest, splat(first)), splat(1.0F));
  };
  return capped * cubic(0.12590244F, 0.002551389F, 5.4535594e-6F) /
         cubic(0.45923558F, 0.022297015F, 0.00017427503F);
}

// The derivative of tanh, from its value. The factors are exact near +-1, where 1 - y^2 isn't.
template <class V>
V tanh_slope(V y) {
  return (1 - y) * (1 + y);
}

}  // namespace mxops
