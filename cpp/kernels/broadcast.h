// The loop of the kernels that are rendered from users' formulas, whose inputs broadcast.
// mxops/_core/broadcasting.py plans it.
//
// The formula sees only flat tiles. An input that is broadcast within a tile is first repeated into
// a buffer, and its gradient is summed from one, so no axis is too short for the vectors.
#pragma once

#include <numeric>

#include "kernels/output.h"
#include "kernels/parallel.h"
#include "kernels/registry.h"
#include "kernels/repeats.h"
#include "simd/batch.h"

namespace mxops {

constexpr int64_t kTileElements = 1024;  // TILE in mxops/_core/broadcasting.py.

// A tile is `steps` along `axis`, with all of the axes after it. It depends on the shape alone.
struct Broadcast {
  Integers extents;  // Outermost first.
  Integers strides;  // For each input, for each axis. 0 where it is broadcast.
  int64_t axis, steps;
  // For each result, the element of scratch at which its terms start, for the kernel sum_terms to
  // add up. If that is negative, the result goes to its output. The terms are for the last inputs.
  Integers starts;

  [[nodiscard]] int64_t inputs() const { return strides.size / extents.size; }
  [[nodiscard]] int64_t stride(int64_t input, int64_t along) const {
    return strides[input * extents.size + along];
  }
  [[nodiscard]] int64_t product(int64_t first, int64_t last) const {
    int64_t product = 1;
    for (; first < last; ++first) product *= extents[first];
    return product;
  }
};

struct Tile {
  int64_t number;
  int64_t row;           // Counts along the axes before the loop's.
  int64_t first, steps;  // Along that axis.
};

// Where an input's part of the tile starts.
inline int64_t offset_of(const Broadcast& loop, int64_t input, const Tile& tile) {
  int64_t offset = tile.first * loop.stride(input, loop.axis);
  for (int64_t axis = loop.axis - 1, rest = tile.row; axis >= 0; rest /= loop.extents[axis--]) {
    offset += rest % loop.extents[axis] * loop.stride(input, axis);
  }
  return offset;
}

// The axes along which an input is broadcast within a tile, outermost first.
struct Repetition {
  Repetition(const Broadcast& loop, int64_t input, const Tile& tile) {
    for (int64_t axis = loop.axis; axis < loop.extents.size; ++axis) {
      const int64_t extent = axis == loop.axis ? tile.steps : loop.extents[axis];
      if (loop.stride(input, axis) != 0) {
        own *= extent;
      } else if (extent > 1) {
        axes[rank++] = {own, extent, loop.product(axis + 1, loop.extents.size)};
      }
    }
  }

  std::array<Repeats, 10> axes;  // Each at least doubles the tile.
  int rank = 0;
  int64_t own = 1;  // How many elements the input itself has in the tile.
};

template <class T>
struct alignas(kVectorBytes) TileBuffer : std::array<T, kTileElements + kLanes<Compute<T>>> {};

// An input as the formula sees it.
template <class S>
class TileReader {
 public:
  const S* read(const S* array, const Broadcast& loop, int64_t input, const Tile& tile) {
    const S* part = array + offset_of(loop, input, tile);
    if (part == part_ && tile.steps <= steps_) return elements_;
    part_ = elements_ = part;
    steps_ = tile.steps;
    const Repetition repetition(loop, input, tile);
    for (int k = repetition.rank - 1; k >= 0; --k) {
      repeat(buffers_[k % 2].data(), elements_, repetition.axes[k]);
      elements_ = buffers_[k % 2].data();
    }
    return elements_;
  }

 private:
  // A value per channel, say, is repeated once for all tiles.
  const S* part_ = nullptr;
  int64_t steps_ = 0;
  const S* elements_ = nullptr;
  std::array<TileBuffer<S>, 2> buffers_;
};

// Sums the tile's terms of an input's gradient, into their place among all of them.
template <class C>
void keep_terms(C* terms, const Broadcast& loop, int64_t input, const Tile& tile, C* all) {
  const Repetition repetition(loop, input, tile);
  for (int k = 0; k < repetition.rank; ++k) sum_repeats(terms, repetition.axes[k]);
  const int64_t stride = loop.stride(input, loop.axis);
  const int64_t step = tile.row * loop.extents[loop.axis] + tile.first;
  std::copy_n(terms, repetition.own,
              all + (stride == 0 ? tile.number * repetition.own : step * stride));
}

// What the formula reads and writes in one tile.
template <class S>
struct TileArrays {
  std::array<const S*, kMaxReads> inputs;
  std::array<Compute<S>*, kMaxInputs> terms;  // Null for a result that goes to its output.
  int64_t start, size;
};

template <class S>
[[gnu::noinline]] void map_tiles(const Call& call, const Broadcast& loop,
                                 Callback<const TileArrays<S>&> formula) {
  using C = Compute<S>;
  const int64_t extent = loop.extents[loop.axis];
  const int64_t per_step = loop.product(loop.axis + 1, loop.extents.size);
  const int64_t rows = loop.product(0, loop.axis);
  const int64_t per_row = divide_up(extent, loop.steps);
  const int64_t inputs = loop.inputs();
  const int64_t results = loop.starts.size;

  const auto share = [&](int64_t begin, int64_t end) {
    std::array<TileReader<S>, kMaxReads> readers;
    std::array<TileBuffer<C>, kMaxInputs> terms;
    TileArrays<S> arrays;
    for (int r = 0; r < results; ++r) {
      arrays.terms[r] = loop.starts[r] < 0 ? nullptr : terms[r].data();
    }
    for (int64_t number = begin; number < end; ++number) {
      const int64_t row = number / per_row;
      const int64_t first = number % per_row * loop.steps;
      const int64_t steps = std::min(loop.steps, extent - first);
      arrays.start = (row * extent + first) * per_step;
      arrays.size = steps * per_step;
      const Tile tile{number, row, first, steps};
      for (int i = 0; i < inputs; ++i) {
        arrays.inputs[i] = readers[i].read(call.input<S>(i), loop, i, tile);
      }
      formula(arrays);
      for (int r = 0; r < results; ++r) {
        if (arrays.terms[r] == nullptr || call.outputs[r].data == nullptr) continue;
        keep_terms(arrays.terms[r], loop, inputs - results + r, tile,
                   static_cast<C*>(call.scratch) + loop.starts[r]);
      }
    }
  };
  parallel_for(rows * per_row, 1, threads_for(rows * extent * per_step, call.threads), share);
}

template <class S>
void put_batch(const Output<S>& output, int64_t index, const Batch<S>& batch, int64_t count) {
  using C = Compute<S>;
  if (count == kBatchElements<S>) {
    across_batch([&](int k) { output.put(index + k * kLanes<C>, batch[k], kLanes<C>); });
    return;
  }
  const Batch<S> stored = batch;  // Indexing the batch itself would keep it out of the registers.
  for_each_vector<C>(
      0, count, [&](int64_t i, int lanes) { output.put(index + i, stored[i / kLanes<C>], lanes); });
}

// Calls f(results..., inputs...) on batches.
template <class S, size_t... I, size_t... R, class F>
void map_broadcast(const Call& call, std::index_sequence<I...> /*inputs*/,
                   std::index_sequence<R...> /*results*/, Broadcast loop, F f) {
  const int64_t steps = loop.axis == 0 ? loop.steps : std::gcd(loop.steps, loop.extents[loop.axis]);
  const int64_t alignment = steps * loop.product(loop.axis + 1, loop.extents.size);
  const std::array outputs{Output<S>(call, alignment, R)...};

  map_tiles<S>(call, loop, [=](const TileArrays<S>& arrays) {
    const std::array inputs{arrays.inputs[I]...};
    const std::array terms{arrays.terms[R]...};
    const int64_t start = arrays.start;
    const int64_t size = arrays.size;
    for (int64_t i = 0; i < size; i += kBatchElements<S>) {
      const int64_t count = std::min(size - i, kBatchElements<S>);
      const auto put = [&](const Output<S>& output, Compute<S>* buffer, const Batch<S>& batch) {
        if (buffer != nullptr) {
          across_batch([&](int k) { store(buffer + i + k * kLanes<Compute<S>>, batch[k]); });
        } else if (output.is_wanted()) {
          put_batch(output, start + i, batch, count);
        }
      };
      std::array<Batch<S>, sizeof...(R)> made;
      f(made[R]..., load_batch(inputs[I] + i, count)...);
      (put(outputs[R], terms[R], made[R]), ...);
    }
  });
}

}  // namespace mxops
