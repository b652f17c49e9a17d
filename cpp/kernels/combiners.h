// The ways in which a fold combines its terms.
#pragma once

#include "simd/vector.h"

namespace mxops {

struct Sum {
  static constexpr bool kShortChunks = false;

  template <class C>
  static constexpr C kIdentity = 0;

  template <class V>
  V operator()(V a, V b) const {
    return add(a, b);
  }
};

// For terms that are summed in their own type: few are added in sequence.
struct PairwiseSum : Sum {
  static constexpr bool kShortChunks = true;
};

// Doubles have no wider type to be summed in.
template <class S>
using SumOf = std::conditional_t<std::is_same_v<S, double>, PairwiseSum, Sum>;

struct Max {
  static constexpr bool kShortChunks = false;

  template <class C>
  static constexpr C kIdentity =
      std::is_integral_v<C> ? std::numeric_limits<C>::min() : -std::numeric_limits<C>::infinity();

  template <class V>
  V operator()(V a, V b) const {
    return maximum(a, b);
  }
};

}  // namespace mxops
