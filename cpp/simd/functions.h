// The further functions of the formula language, on float and double vectors. They take infinities,
// zeros and subnormal numbers as C's do. tests/test_functions.py holds each to its stated error.
#pragma once

#include <array>
#include <cmath>

#include "simd/math.h"

namespace mxops {

template <class V>
constexpr bool kIsSingle = std::is_same_v<Lane<V>, float>;

template <class V>
constexpr Lane<V> kInfinity = std::numeric_limits<Lane<V>>::infinity();

template <class V>
constexpr Lane<V> kNaN = std::numeric_limits<Lane<V>>::quiet_NaN();

// The sum of coefficient(k) x^k for k from K to Terms - 1, over x^K.
template <int Terms, int K = 0, class V, class Coefficient>
V polynomial(V x, Coefficient coefficient) {
  const V first = splat(static_cast<Lane<V>>(coefficient(K)));
  if constexpr (K + 1 == Terms) {
    return first;
  } else {
    return multiply_add(polynomial<Terms, K + 1>(x, coefficient), x, first);
  }
}

// NaN if either is NaN.
template <class V>
V minimum(V a, V b) {
  return -maximum(-a, -b);
}

// Exact.
template <class V>
V floor(V x) {
  const V nearest = round_ties_even(x);
  return nearest > x ? nearest - 1 : nearest;
}

// Correctly rounded.
template <class V>
V sqrt(V x) {
  auto lanes = bit_cast<std::array<Lane<V>, kLanesOf<V>>>(x);
#pragma omp simd
  for (int i = 0; i < kLanesOf<V>; ++i) lanes[i] = std::sqrt(lanes[i]);
  return bit_cast<V>(lanes);
}

// Within 1.5 ULP.
template <class V>
V exp(V x) {
  constexpr Lane<V> kSaturated = kIsSingle<V> ? 105 : 746;
  const auto [shifted, small] = reduce_exponential(clamp(x, -kSaturated, kSaturated));
  const V k = shifted - kExponentShift<Lane<V>>;
#ifdef __AVX512F__
  if constexpr (kIsSingle<V>) return _mm512_maskz_scalef_ps(0xffff, small + 1, k);
#endif
  // Two factors, because 2^k itself may be subnormal or overflow.
  const V half = multiply_add(k, splat(Lane<V>{0.5}), splat(kExponentShift<Lane<V>>));
  const V first = power_of_two(half);
  const V second = power_of_two(shifted - (half - kExponentShift<Lane<V>>));
  return multiply_add(first, small, first) * second;
}

// Within 2.5 ULP.
template <class V>
V expm1(V x) {
  constexpr Lane<V> kModerate = 40;
  const V moderate = x == 0 ? x : moderate_expm1(clamp(x, -kModerate, kModerate));
  return x > kModerate ? exp(x) : moderate;
}

// ln(1 + f) = 2 atanh(s) with s = f / (2 + f), by so many terms of that series after the first.
template <int Terms, class V>
V log1p_series(V f) {
  const V s = f / (f + 2);
  const V rest = s * s * polynomial<Terms>(s * s, [](int k) { return 2.0 / (2 * k + 3); });
  return multiply_add(s, rest - f, f);
}

// Within 2 ULP.
template <class V>
V log(V x) {
  using T = Lane<V>;
  using Bits = Unsigned<V>;
  constexpr T kLift = kFirstWithoutFraction<T>;
  const auto is_subnormal = x < std::numeric_limits<T>::min();
  const auto bits = bit_cast<Bits>(is_subnormal ? x * kLift : x);

  // x = 2^k m, with m from sqrt(1/2) to sqrt(2).
  const auto one = bit_cast<Bits>(splat(T{1}));
  const Bits biased = (bits + (one - bit_cast<Bits>(splat(T{M_SQRT1_2})))) >> kFractionBits<T>;
  const V m = bit_cast<V>(bits - (biased << kFractionBits<T>)+one);
  const V exponent =
      bit_cast<V>(biased | bit_cast<Bits>(splat(kLift))) - (kLift + kExponentBias<T>);
  const V k = is_subnormal ? exponent - kFractionBits<T> : exponent;

  const V small = multiply_add(k, splat(kLn2Low<T>), log1p_series<kIsSingle<V> ? 4 : 10>(m - 1));
  const V finite = multiply_add(k, splat(kLn2High<T>), small);
  const V not_positive = x == 0 ? splat(-kInfinity<V>) : splat(kNaN<V>);
  const V positive = x < kInfinity<V> ? finite : x;
  return x > 0 ? positive : not_positive;
}

// Within 2.5 ULP.
template <class V>
V log1p(V x) {
  const V sum = x + 1;
  const V plain = log(sum);
  // What rounding the sum lost, times the slope there.
  const V corrected = plain + (x - (sum - 1)) / sum;
  const V result = abs(plain) < kInfinity<V> ? corrected : plain;
  return sum == 1 ? x : result;
}

// ln(1 + e^x), within 3 ULP. `decay` is exp(-abs(x)).
template <class V>
V softplus(V x, V decay) {
  return (x < 0 ? 0 : x) + log1p_series<kIsSingle<V> ? 7 : 16>(decay);
}

// Within 3 ULP.
template <class V>
V sigmoid(V x, V decay) {
  return (x < 0 ? decay : 1) / (decay + 1);
}

// Within 3 ULP.
template <class V>
V erf(V x) {
  // Chebyshev fits of erfc(x) e^(x^2) in t = (x - 2) / (x + 2), from x = 1 up to where erf is 1.
  static constexpr std::array kSingleFit{0.255395676,    -0.42718599,   0.241658202,
                                         -0.0789683061,  0.00373237176, 0.00681114013,
                                         -0.000837975439};
  static constexpr std::array kDoubleFit{
      0.25539567631050575,    -0.4271858474139584,    0.24165819424246646,
      -0.07897858101573213,   0.003732892404327764,   0.006997461739200444,
      -0.0008471432509203844, -0.000981977026567889,  4.355560219515472e-05,
      0.00017436116545392264, 2.7525480361206068e-05, -2.7579864674305787e-05,
      -1.396807230177146e-05, 1.392621183618803e-06,  3.789215643758464e-06,
      1.1780775215625583e-06, -5.322696855655786e-07, -4.215301054238321e-07};
  constexpr int kFitTerms = kIsSingle<V> ? kSingleFit.size() : kDoubleFit.size();
  const auto fit = [](int k) { return kIsSingle<V> ? kSingleFit[k] : kDoubleFit[k]; };
  const V size = clamp(abs(x), 0, kIsSingle<V> ? 4 : 6);
  const V far = 1 - exp(-size * size) * polynomial<kFitTerms>((size - 2) / (size + 2), fit);

  // The Taylor series over x, less 1.
  const auto taylor = [](int k) {
    return M_2_SQRTPI / (factorial(k) * (2 * k + 1)) - (k == 0 ? 1 : 0);
  };
  const V near = multiply_add(size, polynomial<kIsSingle<V> ? 11 : 18>(-size * size, taylor), size);
  return with_sign_of(size < 1 ? near : far, x);
}

// Within 2 + 3 |b ln a| ULP.
template <class V>
V power(V a, V b) {
  constexpr Lane<V> kHalf = 0.5;
  const V size = abs(a) == 1 && abs(b) == kInfinity<V> ? 1 : exp(b * log(abs(a)));
  const auto is_whole = floor(b) == b;
  const V whole = floor(b * kHalf) == b * kHalf ? size : with_sign_of(size, a);
  const V fractional = a < 0 && a > -kInfinity<V> ? kNaN<V> : size;
  const V result = is_whole ? whole : fractional;
  return b == 0 || a == 1 ? 1 : result;
}

// A whole exponent up to 8 is multiplied out, within |b| ULP where a^|b| is a normal number.
template <class V>
V power(V a, Lane<V> b) {
  constexpr int kLargest = 8;
  if (!(std::abs(b) <= kLargest) || b != std::trunc(b)) return power(a, splat(b));
  V product = splat(Lane<V>{1});
  for (int left = static_cast<int>(std::abs(b)); left > 0; --left) product *= a;
  return b < 0 ? 1 / product : product;
}

}  // namespace mxops
