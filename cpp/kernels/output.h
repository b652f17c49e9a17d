// Where a kernel's results go: written, added, or streamed past the cache.
#pragma once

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

 private:
  enum class Mode : uint8_t { kWrite, kAdd, kStream };

  S* data_;
  Mode mode_ = Mode::kWrite;
};

}  // namespace mxops
