// A few vectors that are computed side by side.
#pragma once

#include <algorithm>
#include <array>

#include "simd/memory.h"

namespace mxops {

// A formula goes through a batch one function at a time. Vector by vector, its chain of
// dependencies would be too long for the processor to overlap the next. A larger batch would leave
// the registers, and keep the arithmetic from overlapping the loads and stores.
constexpr int kBatch = 4;

template <class S>
using Batch = std::array<Vec<Compute<S>>, kBatch>;

template <class S>
constexpr int64_t kBatchElements = int64_t{kBatch} * kLanes<Compute<S>>;

template <class Body>
void across_batch(Body body) {
#pragma GCC unroll kBatch
  for (int k = 0; k < kBatch; ++k) body(k);
}

// Reads `count` elements and nothing beyond them. The other lanes are zero.
template <class S>
Batch<S> load_batch(const S* from, int64_t count) {
  using C = Compute<S>;
  Batch<S> batch;
  across_batch([&](int k) {
    const int64_t first = int64_t{k} * kLanes<C>;
    prefetch_ahead(from + first);
    if (count == kBatchElements<S>) {
      batch[k] = load<C>(from + first);
    } else {
      batch[k] =
          first < count ? load<C>(from + first, std::min<int>(count - first, kLanes<C>)) : Vec<C>{};
    }
  });
  return batch;
}

}  // namespace mxops
