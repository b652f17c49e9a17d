// The loop of the kernels that are rendered from users' formulas, whose inputs broadcast.
// mxops/_core/broadcasting.py plans it.
#pragma once

#include <numeric>

#include "kernels/output.h"
#include "kernels/parallel.h"
#include "kernels/registry.h"
#include "simd/shuffle.h"

namespace mxops {

// Where a result goes. The gradient of an input that was broadcast goes to scratch memory, and
// the kernel sum_terms then adds it up.
enum class Route : uint8_t { kOutput, kTerms, kSumPerTile };

// Shares out the rows of the innermost axis, cut into tiles that depend on the shape alone.
struct Broadcast {
  Integers extents;  // Outermost first.
  Integers strides;  // For each input, for each axis. The innermost are 1 or 0.
  int64_t tile;
  Integers routes;  // For each result, its Route and the element of scratch at which it starts.

  [[nodiscard]] int64_t inner() const { return extents[extents.size - 1]; }
  [[nodiscard]] int64_t stride(size_t input, int64_t axis) const {
    return strides[static_cast<int64_t>(input) * extents.size + axis];
  }

  template <size_t Inputs>
  [[nodiscard]] std::array<int64_t, Inputs> row_offsets(int64_t row) const {
    std::array<int64_t, Inputs> offsets{};
    for (int64_t axis = extents.size - 2; axis >= 0; row /= extents[axis--]) {
      for (size_t k = 0; k < Inputs; ++k) offsets[k] += row % extents[axis] * stride(k, axis);
    }
    return offsets;
  }
};

template <class S>
class Result {
 public:
  using C = Compute<S>;

  Result(const Call& call, const Broadcast& loop, int index)
      : output_(call, loop.extents.size == 1 ? loop.tile : std::gcd(loop.inner(), loop.tile),
                index),
        route_(static_cast<Route>(loop.routes[2L * index])),
        terms_(static_cast<C*>(call.scratch) + loop.routes[2L * index + 1]) {}

  void put(int64_t index, Vec<C> v, int count, Vec<C>& sum) const {
    if (route_ == Route::kSumPerTile) {
      sum += count == kLanes<C> ? v : first_lanes(v, count, Vec<C>{});
    } else if (route_ == Route::kTerms) {
      store(terms_ + index, v, count);
    } else if (output_.is_wanted()) {
      output_.put(index, v, count);
    }
  }

  void finish(int64_t tile, Vec<C> sum) const {
    if (route_ == Route::kSumPerTile) terms_[tile] = fold_lanes(sum, std::plus<>());
  }

 private:
  Output<S> output_;
  Route route_;
  C* terms_;
};

// A formula goes through a batch one function at a time. Vector by vector, its chain of
// dependencies would be too long for the processor to overlap the next.
constexpr int kBatch = 16;

template <class S>
using Batch = std::array<Vec<Compute<S>>, kBatch>;

// Calls f(vectors, results..., inputs...) on batches, of which so many vectors count.
template <class S, size_t... I, size_t... R, class F>
void map_broadcast(const Call& call, std::index_sequence<I...> /*inputs*/,
                   std::index_sequence<R...> /*results*/, Broadcast loop, F f) {
  using C = Compute<S>;
  constexpr int64_t kStep = kBatch * kLanes<C>;
  const int64_t inner = loop.inner();
  const int64_t tiles = divide_up(inner, loop.tile);
  const int64_t size =
      std::accumulate(loop.extents.begin(), loop.extents.end(), 1L, std::multiplies<>());
  const std::array inputs{call.input<S>(I)...};
  const std::array varies{loop.stride(I, loop.extents.size - 1) != 0 ...};
  const std::array results{Result<S>(call, loop, R)...};

  const auto share = [=](int64_t begin, int64_t end) {
    for (int64_t item = begin; item < end; ++item) {
      const int64_t row = item / tiles;
      const int64_t first = item % tiles * loop.tile;
      const auto offsets = loop.row_offsets<sizeof...(I)>(row);
      const std::array fixed{splat(load<C>(inputs[I] + offsets[I], 1)[0])...};
      std::array<Vec<C>, sizeof...(R)> sums{};
      const int64_t last = std::min(inner, first + loop.tile);
      for (int64_t start = first; start < last; start += kStep) {
        const int64_t stop = std::min(last, start + kStep);
        const auto place = [=](int64_t i) { return static_cast<uint64_t>(i - start) / kLanes<C>; };
        std::array<Batch<S>, sizeof...(I)> read;
        std::array<Batch<S>, sizeof...(R)> made;
        for_each_vector<C>(start, stop, [&](int64_t i, int count) {
          (prefetch_ahead(inputs[I] + offsets[I] + (varies[I] ? i : 0)), ...);
          ((read[I][place(i)] = varies[I] ? load<C>(inputs[I] + offsets[I] + i, count) : fixed[I]),
           ...);
        });
        f(divide_up(stop - start, kLanes<C>), made[R]..., read[I]...);
        for_each_vector<C>(start, stop, [&](int64_t i, int count) {
          (results[R].put(row * inner + i, made[R][place(i)], count, sums[R]), ...);
        });
      }
      (results[R].finish(item, sums[R]), ...);
    }
  };
  parallel_for(size / inner * tiles, 1, threads_for(size, call.threads), share);
}

}  // namespace mxops
