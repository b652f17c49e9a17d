// Memory in which F sequences alternate element by element, as a vector per sequence.
#pragma once

#include <algorithm>

#include "kernels/output.h"
#include "simd/shuffle.h"

namespace mxops {

// More vectors than this go through memory anyway, and unrolling would only add code.
constexpr int kMaxUnrolledParts = 4;

template <int F, class Body>
void for_each_part(Body body) {
  if constexpr (F <= kMaxUnrolledParts) {
#pragma GCC unroll kMaxUnrolledParts
    for (int k = 0; k < F; ++k) body(k);
  } else {
    for (int k = 0; k < F; ++k) body(k);
  }
}

// Reads `count` elements of each sequence.
template <int F, class C, class S>
std::array<Vec<C>, F> load_interleaved(const S* from, int count) {
  std::array<Vec<C>, F> parts;
  for_each_part<F>([&](int k) {
    const int left = count * F - k * kLanes<C>;
    if (left > 0) prefetch_ahead(from + k * kLanes<C>);
    parts[k] = left > 0 ? load<C>(from + k * kLanes<C>, std::min(left, kLanes<C>)) : Vec<C>{};
  });
  return deinterleave(parts);
}

// The same, added up across the sequences.
template <int F, class C, class S>
Vec<C> sum_interleaved(const S* from, int count) {
  const auto parts = load_interleaved<F, C>(from, count);
  Vec<C> total;
  for_each_part<F>([&](int k) { total = k == 0 ? parts[0] : add(total, parts[k]); });
  return total;
}

// Writes `count` elements of each sequence.
template <class S, class V, size_t F>
void put_interleaved(const Output<S>& output, int64_t index, const std::array<V, F>& sequences,
                     int count) {
  const std::array<V, F> parts = interleave(sequences);
  for_each_part<F>([&](int k) {
    const int left = count * static_cast<int>(F) - k * kLanesOf<V>;
    if (left > 0) output.put(index + k * kLanesOf<V>, parts[k], std::min(left, kLanesOf<V>));
  });
}

// Calls body(factor) with `factor` as a constant, if it is one of F. Returns whether it was.
template <int... F, class Body>
bool with_constant(int64_t factor, Body body) {
  return ((factor == F && (body(std::integral_constant<int, F>{}), true)) || ...);
}

}  // namespace mxops
