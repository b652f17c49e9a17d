// How a reduction walks its input.
//
// A group is the set of elements that reduce to one value. A slice is one or more neighbouring
// groups, which a kernel can pass over several times while they are in the cache. A slice is cut
// into chunks that depend on its shape alone, so any number of threads gives the same bits.
#pragma once

#include <array>

#include "kernels/parallel.h"
#include "kernels/registry.h"
#include "simd/shuffle.h"

namespace mxops {

constexpr int64_t kChunkElements = 1 << 14;

// Some axes of a dense array, innermost first.
class Axes {
 public:
  void append(int64_t extent, int64_t stride) {
    axes_[rank_++] = {extent, stride};
    count_ *= extent;
  }

  [[nodiscard]] int64_t count() const { return count_; }

  [[nodiscard]] int64_t offset(int64_t index) const {
    int64_t offset = 0;
    int axis = 0;
    for (; axis + 1 < rank_; ++axis) {
      offset += index % axes_[axis].extent * axes_[axis].stride;
      index /= axes_[axis].extent;
    }
    return offset + index * axes_[axis].stride;
  }

 private:
  struct Axis {
    int64_t extent, stride;
  };

  // Kept and reduced axes alternate, each at least 2 long, in fewer than 2^31 elements.
  std::array<Axis, 16> axes_{};
  int rank_ = 0;
  int64_t count_ = 1;
};

// Made from (extent, is reduced) per axis, outermost first.
struct Grouping {
  explicit Grouping(Integers axes)
      : inner(axes[axes.size - 2]), inner_is_reduced(axes[axes.size - 1] != 0), size(inner) {
    for (int64_t at = axes.size - 4; at >= 0; at -= 2) {
      const int64_t extent = axes[at];
      (axes[at + 1] != 0 ? reduced : kept).append(extent, size);
      size *= extent;
    }
  }

  int64_t inner;  // The innermost axis, which is in neither `kept` nor `reduced`.
  bool inner_is_reduced;
  int64_t size;
  Axes kept, reduced;
};

struct Slice {
  const Grouping* grouping;
  int64_t start;  // Of the first element in the array.
  int64_t group;  // The first group's place in a reduced array.
  int threads;
};

// The innermost axis is reduced: one group, made of contiguous runs.
struct Runs : Slice {
  static constexpr int kMaxWidth = 1;
  static constexpr int kShortChunk = 16 * 4 * kLanes<double>;  // 16 steps of fold().
  static constexpr int width = 1;

  [[nodiscard]] int64_t group_size() const { return grouping->inner * grouping->reduced.count(); }
  [[nodiscard]] static int64_t chunk_size() { return kChunkElements; }

  // Calls body(first, last) for the stretches of the array that hold [begin, end) of the group.
  template <class Body>
  void for_each_stretch(int64_t begin, int64_t end, Body body) const {
    const int64_t length = grouping->inner;
    for (int64_t run = begin == 0 ? 0 : begin / length; begin < end; ++run) {
      const int64_t stop = std::min(end, (run + 1) * length);
      const int64_t shift = start + grouping->reduced.offset(run) - run * length;
      body(begin + shift, stop + shift);
      begin = stop;
    }
  }

  // Calls body(index, column, count) for each vector of [begin, end) of the group.
  template <class C, class Body>
  void visit(int64_t begin, int64_t end, Body body) const {
    for_each_stretch(begin, end, [&](int64_t first, int64_t last) {
      for_each_vector<C>(first, last, [&](int64_t i, int count) { body(i, 0, count); });
    });
  }

  // Combines term(index, column, count) over [begin, end) of the group.
  template <class C, class Combine, class Term>
  void fold(int64_t begin, int64_t end, Combine combine, Term term, C* result) const {
    constexpr int64_t kStep = kLanes<C>;
    const Vec<C> identity = splat(Combine::template kIdentity<C>);
    Vec<C> total = identity;
    for_each_stretch(begin, end, [&](int64_t i, int64_t last) {
      for (; i + 4 * kStep <= last; i += 4 * kStep) {
        const auto at = [&](int k) { return term(i + k * kStep, 0, kStep); };
        total = combine(total, combine(combine(at(0), at(1)), combine(at(2), at(3))));
      }
      for_each_vector<C>(i, last, [&](int64_t index, int count) {
        const Vec<C> v = term(index, 0, count);
        total = combine(total, count == kStep ? v : first_lanes(v, count, identity));
      });
    });
    *result = fold_lanes(total, combine);
  }
};

// The innermost axis is kept: `width` groups side by side, each a column through many rows.
struct Columns : Slice {
  // Whole vectors of any type, and whole windows of any length up to 6.
  static constexpr int kMaxWidth = 960;
  static constexpr int kShortChunk = 16 * 4;  // 16 steps of fold().
  int width;

  [[nodiscard]] int64_t group_size() const { return grouping->reduced.count(); }
  [[nodiscard]] int64_t chunk_size() const {
    return std::max<int>(256, static_cast<int>(kChunkElements) / width);
  }
  [[nodiscard]] int64_t row(int64_t index) const { return start + grouping->reduced.offset(index); }

  template <class C, class Body>
  void visit(int64_t begin, int64_t end, Body body) const {
    for (; begin < end; ++begin) {
      const int64_t first = row(begin);
      for_each_vector<C>(0, width, [&](int64_t j, int count) { body(first + j, j, count); });
    }
  }

  // `result` has room for whole vectors.
  template <class C, class Combine, class Term>
  void fold(int64_t begin, int64_t end, Combine combine, Term term, C* result) const {
    const auto absorb = [&](int64_t j, Vec<C> v) {
      store(result + j, combine(load<C>(result + j), v));
    };
    visit<C>(begin, begin + 1,
             [&](int64_t i, int64_t j, int count) { store(result + j, term(i, j, count)); });
    for (++begin; begin + 4 <= end; begin += 4) {
      const std::array rows{row(begin), row(begin + 1), row(begin + 2), row(begin + 3)};
      for_each_vector<C>(0, width, [&](int64_t j, int count) {
        const auto at = [&](int k) { return term(rows[k] + j, j, count); };
        absorb(j, combine(combine(at(0), at(1)), combine(at(2), at(3))));
      });
    }
    visit<C>(begin, end, [&](int64_t i, int64_t j, int count) { absorb(j, term(i, j, count)); });
  }
};

// Calls body(slice_at(index, threads)) for all slices. Threads take whole slices when there are
// enough to go round, and otherwise share the chunks of each.
template <class SliceAt, class Body>
void share_slices(int64_t count, int threads, SliceAt slice_at, const Body& body) {
  const auto first = slice_at(0, 1);
  const bool share_chunks =
      count < 4L * threads && count % threads != 0 && first.group_size() > first.chunk_size();
  parallel_for(count, 1, share_chunks ? 1 : threads, [=](int64_t begin, int64_t end) {
    for (; begin < end; ++begin) body(slice_at(begin, share_chunks ? threads : 1));
  });
}

template <class Body>
void for_each_columns(const Grouping& grouping, int threads, const Body& body) {
  const int64_t tiles = divide_up(grouping.inner, Columns::kMaxWidth);
  const auto slice_at = [&grouping, tiles](int64_t index, int team) {
    const int64_t outer = tiles == 1 ? index : index / tiles;
    const int64_t column = (index - outer * tiles) * Columns::kMaxWidth;
    const auto width = std::min<int64_t>(Columns::kMaxWidth, grouping.inner - column);
    return Columns{
        {&grouping, grouping.kept.offset(outer) + column, outer * grouping.inner + column, team},
        static_cast<int>(width)};
  };
  share_slices(grouping.kept.count() * tiles, threads_for(grouping.size, threads), slice_at, body);
}

// Calls body(slice) for all slices, which are either Runs or Columns.
template <class Body>
void for_each_slice(const Grouping& grouping, int threads, const Body& body) {
  if (!grouping.inner_is_reduced) {
    for_each_columns(grouping, threads, body);
    return;
  }
  const auto slice_at = [&grouping](int64_t index, int team) {
    return Runs{{&grouping, grouping.kept.offset(index), index, team}};
  };
  share_slices(grouping.kept.count(), threads_for(grouping.size, threads), slice_at, body);
}

}  // namespace mxops
