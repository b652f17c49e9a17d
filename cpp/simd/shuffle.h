// Moving lanes: interleaving of several vectors, and folding.
#pragma once

#include <array>

#include "simd/vector.h"

namespace mxops {

// Lane i of the result is lane Pattern::source(i) of `a` followed by `b`.
template <class Pattern, class V, int... I>
V shuffle(V a, V b, std::integer_sequence<int, I...> /*lanes*/) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pattern::source(I)...);
#else
  return __builtin_shuffle(a, b, Signed<V>{Pattern::source(I)...});
#endif
}

template <class Pattern, class V>
V shuffle(V a, V b) {
  return shuffle<Pattern>(a, b, std::make_integer_sequence<int, kLanesOf<V>>{});
}

template <int Distance>
struct Neighbour {
  static constexpr int source(int lane) { return lane ^ Distance; }
};

// Combines all lanes into one value, in a fixed order.
template <class V, int Distance = kLanesOf<V> / 2, class Combine>
Lane<V> fold_lanes(V v, Combine combine) {
  if constexpr (Distance == 0) {
    return v[0];
  } else {
    return fold_lanes<V, Distance / 2>(combine(v, shuffle<Neighbour<Distance>>(v, v)), combine);
  }
}

// Vector K of P vectors of N lanes, once they are interleaved (Zip) or taken apart again.
template <bool Zip, int P, int N, int K>
struct Weave {
  static constexpr int source(int lane) {
    const int position = K * N + lane;
    return Zip ? position % P * N + position / P : lane * P + K;
  }
  struct FirstTwo {
    static constexpr int source(int lane) { return Weave::source(lane) % (2 * N); }
  };
  struct Third {
    static constexpr int source(int lane) {
      return Weave::source(lane) < 2 * N ? lane : Weave::source(lane) - N;
    }
  };

  template <class V>
  static V from(const std::array<V, P>& v) {
    const V two = shuffle<FirstTwo>(v[0], v[1]);
    if constexpr (P == 2) {
      return two;
    } else {
      return shuffle<Third>(two, v[2]);
    }
  }
};

template <bool Zip, class V, size_t P, int... K>
std::array<V, P> weave(const std::array<V, P>& v, std::integer_sequence<int, K...> /*parts*/) {
  return {Weave<Zip, P, kLanesOf<V>, K>::from(v)...};
}

// One round over F vectors: it zips those that lie F / P apart, or undoes that.
template <bool Zip, int P, class V, size_t F>
std::array<V, F> weave_round(const std::array<V, F>& in) {
  constexpr int kGroups = F / P;
  std::array<V, F> out;
#pragma GCC unroll 16
  for (int group = 0; group < kGroups; ++group) {
    std::array<V, P> parts;
#pragma GCC unroll 3
    for (int p = 0; p < P; ++p) parts[p] = in[Zip ? group + p * kGroups : group * P + p];
    parts = weave<Zip>(parts, std::make_integer_sequence<int, P>{});
#pragma GCC unroll 3
    for (int p = 0; p < P; ++p) out[Zip ? group * P + p : group + p * kGroups] = parts[p];
  }
  return out;
}

// Rounds of two and of three compose to any factor made of them, as in a perfect shuffle.
template <bool Zip, int Remaining, class V, size_t F>
std::array<V, F> weave_rounds(const std::array<V, F>& v) {
  if constexpr (Remaining == 1) {
    return v;
  } else {
    constexpr int kRadix = Remaining % 2 == 0 ? 2 : 3;
    static_assert(Remaining % kRadix == 0);
    return weave_rounds<Zip, Remaining / kRadix>(weave_round<Zip, kRadix>(v));
  }
}

// {a0 a1 ...}, {b0 b1 ...} -> {a0 b0 a1 b1 ...}
template <class V, size_t F>
std::array<V, F> interleave(const std::array<V, F>& v) {
  return weave_rounds<true, F>(v);
}

// {a0 b0 a1 b1 ...} -> {a0 a1 ...}, {b0 b1 ...}
template <class V, size_t F>
std::array<V, F> deinterleave(const std::array<V, F>& v) {
  return weave_rounds<false, F>(v);
}

}  // namespace mxops
