// Memory in which F sequences alternate element by element, as a vector per sequence.
#pragma once

#include <algorithm>
#include <initializer_list>

#include "kernels/output.h"
#include "simd/shuffle.h"

namespace mxops {

// Reads `count` elements of each sequence.
template <int F, class C, class S>
std::array<Vec<C>, F> load_interleaved(const S* from, int count) {
  std::array<Vec<C>, F> parts;
#pragma GCC unroll 4
  for (int k = 0; k < F; ++k) {
    const int left = count * F - k * kLanes<C>;
    if (left > 0) prefetch_ahead(from + k * kLanes<C>);
    parts[k] = left > 0 ? load<C>(from + k * kLanes<C>, std::min(left, kLanes<C>)) : Vec<C>{};
  }
  return deinterleave(parts);
}

// Writes `count` elements of each sequence.
template <class S, class V, size_t F>
void put_interleaved(const Output<S>& output, int64_t index, const std::array<V, F>& sequences,
                     int count) {
  const std::array<V, F> parts = interleave(sequences);
#pragma GCC unroll 4
  for (int k = 0; k < static_cast<int>(F); ++k) {
    const int left = count * static_cast<int>(F) - k * kLanesOf<V>;
    if (left > 0) output.put(index + k * kLanesOf<V>, parts[k], std::min(left, kLanesOf<V>));
  }
}

// Calls body(factor) with `factor` as a constant, if it is one of F. Returns whether it was.
template <int... F, class Body>
bool with_constant(int64_t factor, Body body) {
  return ((factor == F && (body(std::integral_constant<int, F>{}), true)) || ...);
}

}  // namespace mxops
