// Where a kernel's results go: written, added, or streamed past the cache.
#pragma once

#include <algorithm>
#include <array>

#include "kernels/call.h"
#include "simd/memory.h"

namespace mxops {

template <class S>
class Output {
 public:
  // Rows begin at multiples of `row_alignment` elements. Streaming needs all of them aligned,
  // because a cache line that is written both ways is very slow.
  Output(const Call& call, int64_t row_alignment, int index = 0) : data_(call.output<S>(index)) {
    const auto misfit = reinterpret_cast<uintptr_t>(data_) | row_alignment * sizeof(S);
    if (call.outputs[index].add) {
      mode_ = Mode::kAdd;
    } else if (call.exceeds_cache && misfit % kStreamAlignment == 0) {
      mode_ = Mode::kStream;
    }
  }

  [[nodiscard]] bool is_wanted() const { return data_ != nullptr; }

  template <class V>
  void put(int64_t index, V v, int count) const {
    S* to = data_ + index;
    // Only plain writes are ever fast enough for a jump to matter.
    if (__builtin_expect(static_cast<long>(mode_ != Mode::kWrite), 0) != 0) {
      if (mode_ == Mode::kAdd) {
        v = add(v, load<Lane<V>>(to, count));
      } else if (stream(to, v, count)) {
        return;
      }
    }
    prefetch_ahead(to);
    store(to, v, count);
  }

  // Puts value(index, count, nth) for each vector of C in a row of elements. `nth` counts the
  // vectors that are put in one step.
  template <class C, class Value>
  void fill(int64_t begin, int64_t length, Value value) const {
    const int tail = static_cast<int>(length) & (kLanes<C> - 1);
    const int64_t end = begin + length - tail;
    // Jumps and prefetches for each part of a line would take longer than the memory does.
    constexpr int kStep = kVectorBytes >= 32 ? std::min(4UL, kLineBytes / sizeof(Stored<S, C>)) : 1;
    if constexpr (kStep > 1) {
      for (; begin + kStep * kLanes<C> <= end; begin += kStep * kLanes<C>) {
        std::array<Vec<C>, kStep> line;
#pragma GCC unroll 4
        for (int k = 0; k < kStep; ++k) line[k] = value(begin + k * kLanes<C>, kLanes<C>, k);
        put_line(data_ + begin, line);
      }
    }
    for (; begin < end; begin += kLanes<C>) put(begin, value(begin, kLanes<C>, 0), kLanes<C>);
    if (tail > 0) put(end, value(end, tail, 0), tail);
  }

 private:
  enum class Mode : uint8_t { kWrite, kAdd, kStream };

  template <class V, size_t N>
  void put_line(S* to, std::array<V, N> line) const {
    const auto each = [&](auto body) {
#pragma GCC unroll 4
      for (size_t k = 0; k < N; ++k) body(to + k * kLanesOf<V>, line[k]);
    };
    if (mode_ == Mode::kStream && sizeof(S) * kLanesOf<V> >= kStreamAlignment) {
      each([](S* at, V v) { stream(at, v, kLanesOf<V>); });
      return;
    }
    if (mode_ == Mode::kAdd) each([](S* at, V& v) { v = add(v, load<Lane<V>>(at)); });
    prefetch_ahead(to);
    each([](S* at, V v) { store(at, v); });
  }

  S* data_;
  Mode mode_ = Mode::kWrite;
};

}  // namespace mxops
