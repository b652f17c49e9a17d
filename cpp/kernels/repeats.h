// Repeating blocks of elements, and combining such repeats again, in buffers that fit the nearest
// cache. Each buffer has room for a further vector.
#pragma once

#include "kernels/combiners.h"
#include "kernels/interleaved.h"

namespace mxops {

// The block of `size` elements, `times` times in a row.
template <class S>
[[gnu::noinline]] void repeat_block(S* to, const S* from, int64_t size, int64_t times) {
  using C = Compute<S>;
  // From the back, so that what a partial vector writes too much is written over.
  for (int64_t i = (size - 1) / kLanes<C> * kLanes<C>; i >= 0; i -= kLanes<C>) {
    const Vec<C> v = load<C>(from + i, std::min<int64_t>(size - i, kLanes<C>));
    for (int64_t k = 0; k < times; ++k) store(to + k * size + i, v);
  }
}

// Combines `times` blocks of `size` elements into the first, pairwise.
template <class C, class Combine>
[[gnu::noinline, gnu::flatten]] void fold_block(C* blocks, int64_t size, int64_t times,
                                                Combine combine) {
  for (; times > 1; times -= times / 2) {
    const C* upper = blocks + (times - times / 2) * size;
    for_each_vector<C>(0, times / 2 * size, [&](int64_t i, int count) {
      store(blocks + i, combine(load<C>(blocks + i, count), load<C>(upper + i, count)), count);
    });
  }
}

// The shape (count, times, size), whose middle axis holds the repeats.
struct Repeats {
  int64_t count, times, size;
};

template <class S>
void repeat(S* to, const S* from, Repeats shape) {
  using C = Compute<S>;
  const auto by_shuffles = [&](auto times) {
    for (int64_t i = 0; i < shape.count; i += kLanes<C>) {
      std::array<Vec<C>, times> copies;
      copies.fill(load<C>(from + i, std::min<int64_t>(shape.count - i, kLanes<C>)));
      prefetch_ahead(from + i);
      copies = interleave(copies);
      for_each_part<times>([&](int k) {
        const int64_t at = i * times + k * kLanes<C>;
        if (at < shape.count * times) store(to + at, copies[k]);
      });
    }
  };
  const int64_t all = shape.count * shape.size;
  if (shape.size >= kLanes<C>) {
    for (int64_t i = 0; i < all; i += shape.size) {
      repeat_block(to + i * shape.times, from + i, shape.size, shape.times);
    }
  } else if (shape.size > 1) {
    for (int64_t i = 0; i < all; i += shape.size) {
      const Vec<C> v = load<C>(from + i, std::min<int64_t>(all - i, kLanes<C>));
      for (int64_t k = 0; k < shape.times; ++k, to += shape.size) store(to, v);
    }
  } else if (!with_constant<2, 3, 4>(shape.times, by_shuffles)) {
    for (int64_t i = 0; i < shape.count; ++i, to += shape.times) {
      const Vec<C> v = load_splat<C>(from + i);
      for (int64_t k = 0; k < shape.times; k += kLanes<C>) store(to + k, v);
    }
  }
}

// The gradient of repeat(), in place.
template <class C>
void sum_repeats(C* terms, Repeats shape) {
  const auto by_shuffles = [&](auto times) {
    for (int64_t i = 0; i < shape.count; i += kLanes<C>) {
      const int count = std::min<int64_t>(shape.count - i, kLanes<C>);
      store(terms + i, sum_interleaved<times, C>(terms + i * times, count));
    }
  };
  if (shape.size > 1 && shape.size < kLanes<C> && shape.times <= kLanes<C>) {
    for (int64_t i = 0; i < shape.count * shape.size; i += shape.size) {
      Vec<C> total{};
      for (int64_t k = 0; k < shape.times; ++k) {
        total += load<C>(terms + i * shape.times + k * shape.size);
      }
      store(terms + i, total, static_cast<int>(shape.size) & (kLanes<C> - 1));
    }
  } else if (shape.size > 1) {
    for (int64_t i = 0; i < shape.count * shape.size; i += shape.size) {
      C* blocks = terms + i * shape.times;
      fold_block(blocks, shape.size, shape.times, Sum{});
      for_each_vector<C>(0, shape.size, [&](int64_t k, int count) {
        store(terms + i + k, load<C>(blocks + k, count), count);
      });
    }
  } else if (!with_constant<2, 3, 4>(shape.times, by_shuffles)) {
    for (int64_t i = 0; i < shape.count; ++i) {
      Vec<C> total{};
      for_each_vector<C>(i * shape.times, (i + 1) * shape.times, [&](int64_t k, int count) {
        total += first_lanes(load<C>(terms + k), count, Vec<C>{});
      });
      terms[i] = fold_lanes(total, Sum{});
    }
  }
}

}  // namespace mxops
