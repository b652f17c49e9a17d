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
  int width;      // How many groups.
  int threads;
};

// The innermost axis is reduced: one group made of contiguous runs, or `width` groups in a row that
// are one short run each.
struct Runs : Slice {
  static constexpr int kMaxWidth = 64;
  static constexpr int64_t kFullSlice = 4096;  // Elements. More would leave the nearest cache.
  static constexpr int kShortChunk = 16 * 4 * kLanes<double>;  // 16 steps of fold().

  [[nodiscard]] int64_t group_size() const { return grouping->inner * grouping->reduced.count(); }
  [[nodiscard]] static int64_t chunk_size() { return kChunkElements; }
  [[nodiscard]] int64_t group_stride() const { return grouping->inner; }
  // From a run of a few pages, a look along the array would often land in another group.
  [[nodiscard]] int64_t bytes_ahead(int64_t element_bytes) const {
    const int64_t pages = grouping->inner * element_bytes / kPageBytes;
    const bool to_next_run = grouping->reduced.count() > 1 && 1 <= pages && pages < 4;
    return to_next_run ? grouping->reduced.offset(1) * element_bytes : kPageBytes;
  }

  // Calls body(first, last) for the stretches of the array that hold [begin, end) of group 0.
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

  // Calls body(index, group, count) for each vector of [begin, end) of each group.
  template <class C, class Body>
  void visit(int64_t begin, int64_t end, Body body) const {
    const int64_t stride = group_stride();
    for_each_stretch(begin, end, [&](int64_t first, int64_t last) {
      const int tail = static_cast<int>(last - first) & (kLanes<C> - 1);
      const int64_t whole = last - first - tail;
      for (int64_t j = 0; j < width; ++j, first += stride) {
        for (int64_t i = first; i < first + whole; i += kLanes<C>) body(i, j, kLanes<C>);
        if (tail > 0) body(first + whole, j, tail);
      }
    });
  }

  // Combines term(index, group, count) over [begin, end) of each group. `result` has room for
  // whole vectors.
  template <class C, class Combine, class Term>
  void fold(int64_t begin, int64_t end, Combine combine, Term term, C* result) const {
    constexpr int64_t kStep = kLanes<C>;
    const Vec<C> identity = splat(Combine::template kIdentity<C>);
    std::array<Vec<C>, kMaxWidth> totals;
    Vec<C> earlier = identity;  // Only a lone group has several stretches.
    const int64_t stride = group_stride();
    for_each_stretch(begin, end, [&](int64_t first, int64_t last) {
      const int tail = static_cast<int>(last - first) & (kStep - 1);
      const int64_t whole = last - first - tail;
      const int64_t in_fours = whole / (4 * kStep) * (4 * kStep);
      for (int64_t j = 0, run = first; j < width; ++j, run += stride) {
        Vec<C> total = earlier;
        const auto at = [&](int64_t i, int k) { return term(run + i + k * kStep, j, kStep); };
        for (int64_t i = 0; i < in_fours; i += 4 * kStep) {
          total = combine(total, combine(combine(at(i, 0), at(i, 1)), combine(at(i, 2), at(i, 3))));
        }
        for (int64_t i = in_fours; i < whole; i += kStep) total = combine(total, at(i, 0));
        totals[j] = total;
      }
      // In a loop of their own, the tails share one mask.
      for (int64_t j = 0; tail > 0 && j < width; ++j) {
        const Vec<C> v = term(first + j * stride + whole, j, tail);
        totals[j] = combine(totals[j], first_lanes(v, tail, identity));
      }
      earlier = totals[0];
    });
    fold_lanes_of_each(totals.data(), width, combine);
    for (int j = 0; j < width; j += kStep) store(result + j, totals[j / kStep]);
  }
};

// The innermost axis is kept: `width` groups side by side, each a column through many rows.
struct Columns : Slice {
  // Whole vectors of any type, and whole windows of any length up to 4.
  static constexpr int kMaxWidth = 2112, kNarrowWidth = 960;
  static constexpr int kShortChunk = 16 * 4;  // 16 steps of fold().

  [[nodiscard]] int64_t group_size() const { return grouping->reduced.count(); }
  [[nodiscard]] int64_t chunk_size() const {
    return std::max<int>(256, static_cast<int>(kChunkElements) / width);
  }
  [[nodiscard]] static int64_t group_stride() { return 1; }
  // Far enough to reach the rows of fold()'s next step, if it has several.
  [[nodiscard]] int64_t bytes_ahead(int64_t element_bytes) const {
    return std::max(kPageBytes, group_size() > 8 ? 4 * grouping->inner * element_bytes : 0);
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
    const auto absorb = [&, first = begin](auto rows_at_once) {
      constexpr int kRows = decltype(rows_at_once)::value;
      for (; begin + kRows <= end; begin += kRows) {
        std::array<int64_t, kRows> rows;
#pragma GCC unroll 4
        for (int k = 0; k < kRows; ++k) rows[k] = row(begin + k);
        for_each_vector<C>(0, width, [&](int64_t j, int count) {
          const auto at = [&](int k) { return term(rows[k] + j, j, count); };
          const auto joined = [&] {
            if constexpr (kRows == 1) {
              return at(0);
            } else {
              return combine(combine(at(0), at(1)), combine(at(2), at(3)));
            }
          };
          const Vec<C> v = joined();
          store(result + j, begin == first ? v : combine(load<C>(result + j), v));
        });
      }
    };
    absorb(std::integral_constant<int, 4>{});
    absorb(std::integral_constant<int, 1>{});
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
  // Many rows get narrower tiles, so that a slice stays in the cache.
  const int64_t tile = grouping.reduced.count() < 64 ? Columns::kMaxWidth : Columns::kNarrowWidth;
  const int64_t tiles = divide_up(grouping.inner, tile);
  const auto slice_at = [=, &grouping](int64_t index, int team) {
    const int64_t outer = tiles == 1 ? index : index / tiles;
    const int64_t column = (index - outer * tiles) * tile;
    const auto width = std::min(tile, grouping.inner - column);
    return Columns{{&grouping, grouping.kept.offset(outer) + column,
                    outer * grouping.inner + column, static_cast<int>(width), team}};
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
  const int64_t groups = grouping.kept.count();
  const int64_t fitting = grouping.reduced.count() == 1 ? Runs::kFullSlice / grouping.inner : 1;
  const int64_t width = std::clamp<int64_t>(fitting, 1, Runs::kMaxWidth);
  const auto slice_at = [=, &grouping](int64_t index, int team) {
    const int64_t first = index * width;
    const auto count = static_cast<int>(std::min(width, groups - first));
    return Runs{{&grouping, grouping.kept.offset(first), first, count, team}};
  };
  share_slices(divide_up(groups, width), threads_for(grouping.size, threads), slice_at, body);
}

}  // namespace mxops
