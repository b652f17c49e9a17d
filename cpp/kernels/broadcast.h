// The loop of the kernels that are rendered from users' formulas, whose inputs broadcast.
// mxops/_core/broadcasting.py plans it.
#pragma once

#include <numeric>

#include "kernels/output.h"
#include "kernels/parallel.h"
#include "kernels/registry.h"
#include "simd/batch.h"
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
};

// Where each input's part of a row starts. For short rows, dividing at each would take the longest.
template <size_t Inputs>
class RowCursor {
 public:
  RowCursor(const Broadcast& loop, int64_t row) : loop_(loop), row_(row) { locate(); }

  [[nodiscard]] int64_t row() const { return row_; }
  [[nodiscard]] int64_t offset(size_t input) const { return offsets_[input]; }

  void advance() {
    if (++row_ == end_of_run_) {
      locate();
    } else {
      for (size_t k = 0; k < Inputs; ++k) offsets_[k] += loop_.stride(k, row_axis());
    }
  }

 private:
  [[nodiscard]] int64_t row_axis() const { return loop_.extents.size - 2; }

  void locate() {
    const int64_t run = row_axis() < 0 ? 1 : loop_.extents[row_axis()];
    end_of_run_ = (row_ / run + 1) * run;
    offsets_ = {};
    for (int64_t axis = row_axis(), rest = row_; axis >= 0; rest /= loop_.extents[axis--]) {
      for (size_t k = 0; k < Inputs; ++k) {
        offsets_[k] += rest % loop_.extents[axis] * loop_.stride(k, axis);
      }
    }
  }

  Broadcast loop_;
  int64_t row_;
  int64_t end_of_run_ = 0;  // The next row at which a further axis moves.
  std::array<int64_t, Inputs> offsets_{};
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

  void put(int64_t index, const Batch<S>& batch, int64_t count, Vec<C>& sum) const {
    if (count == kBatchElements<S>) {
      across_batch([&](int k) { put(index + k * kLanes<C>, batch[k], kLanes<C>, sum); });
      return;
    }
    const Batch<S> stored = batch;  // Indexing the batch itself would keep it out of the registers.
    for_each_vector<C>(
        0, count, [&](int64_t i, int lanes) { put(index + i, stored[i / kLanes<C>], lanes, sum); });
  }

  void finish(int64_t tile, Vec<C> sum) const {
    if (route_ == Route::kSumPerTile) terms_[tile] = fold_lanes(sum, std::plus<>());
  }

 private:
  void put(int64_t index, Vec<C> v, int count, Vec<C>& sum) const {
    if (route_ == Route::kSumPerTile) {
      sum += count == kLanes<C> ? v : first_lanes(v, count, Vec<C>{});
    } else if (route_ == Route::kTerms) {
      store(terms_ + index, v, count);
    } else if (output_.is_wanted()) {
      output_.put(index, v, count);
    }
  }

  Output<S> output_;
  Route route_;
  C* terms_;
};

// Calls f(results..., inputs...) on batches.
template <class S, size_t... I, size_t... R, class F>
void map_broadcast(const Call& call, std::index_sequence<I...> /*inputs*/,
                   std::index_sequence<R...> /*results*/, Broadcast loop, F f) {
  using C = Compute<S>;
  const int64_t inner = loop.inner();
  const int64_t tiles = divide_up(inner, loop.tile);
  const int64_t size =
      std::accumulate(loop.extents.begin(), loop.extents.end(), 1L, std::multiplies<>());
  const std::array inputs{call.input<S>(I)...};
  const std::array varies{loop.stride(I, loop.extents.size - 1) != 0 ...};
  const std::array results{Result<S>(call, loop, R)...};

  const auto share = [=](int64_t begin, int64_t end) {
    RowCursor<sizeof...(I)> cursor(loop, begin / tiles);
    for (int64_t item = begin, first = begin % tiles * loop.tile; item < end; ++item) {
      const std::array rows{inputs[I] + cursor.offset(I)...};
      const std::array fixed{splat(load<C>(rows[I], 1)[0])...};
      std::array<Vec<C>, sizeof...(R)> sums{};
      const int64_t last = std::min(inner, first + loop.tile);
      for (int64_t i = first; i < last; i += kBatchElements<S>) {
        const int64_t count = std::min(last - i, kBatchElements<S>);
        std::array<Batch<S>, sizeof...(R)> made;
        f(made[R]..., (varies[I] ? load_batch(rows[I] + i, count) : filled_batch<S>(fixed[I]))...);
        (results[R].put(cursor.row() * inner + i, made[R], count, sums[R]), ...);
      }
      (results[R].finish(item, sums[R]), ...);
      first = last == inner ? 0 : last;
      if (first == 0) cursor.advance();
    }
  };
  parallel_for(size / inner * tiles, 1, threads_for(size, call.threads), share);
}

}  // namespace mxops
