// A nest of loops that steps through a source and a target at once.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

namespace mxops {

struct Loop {
  int64_t extent, source_stride, target_stride;
};

// Outermost first.
class LoopNest {
 public:
  void append(Loop loop) { loops_[rank_++] = loop; }

  // Reorders the loops so that the source is read from front to back.
  void follow_source() {
    std::sort(loops_.begin(), loops_.begin() + std::min(rank_, kMaxRank),
              [](Loop a, Loop b) { return a.source_stride > b.source_stride; });
  }

  [[nodiscard]] const Loop* begin() const { return loops_.data(); }
  [[nodiscard]] const Loop* end() const { return loops_.data() + rank_; }

  [[nodiscard]] int64_t count() const {
    int64_t count = 1;
    for (const Loop& loop : *this) count *= loop.extent;
    return count;
  }

  // Calls body(source offset, target offset) for steps [first, last) of the nest.
  template <class Body>
  void walk(int64_t first, int64_t last, Body body) const {
    const Loop inner = rank_ == 0 ? Loop{1, 0, 0} : loops_[rank_ - 1];
    std::array<int64_t, kMaxRank> position{};
    int64_t source = 0;
    int64_t target = 0;
    const auto advance = [&](int axis, int64_t steps) {
      position[axis] += steps;
      source += steps * loops_[axis].source_stride;
      target += steps * loops_[axis].target_stride;
    };
    int64_t outer = first / inner.extent;
    for (int axis = rank_ - 2; axis >= 0; --axis) {
      advance(axis, outer % loops_[axis].extent);
      outer /= loops_[axis].extent;
    }
    for (int64_t i = first % inner.extent; first < last; i = 0) {
      const int64_t stop = std::min(inner.extent, i + last - first);
      first += stop - i;
      for (; i < stop; ++i) {
        body(source + i * inner.source_stride, target + i * inner.target_stride);
      }
      for (int axis = rank_ - 2; axis >= 0; --axis) {
        advance(axis, 1);
        if (position[axis] < loops_[axis].extent) break;
        advance(axis, -loops_[axis].extent);
      }
    }
  }

 private:
  // Batch, channel, and two for each of three spatial axes.
  static constexpr int kMaxRank = 8;

  std::array<Loop, kMaxRank> loops_{};
  int rank_ = 0;
};

}  // namespace mxops
