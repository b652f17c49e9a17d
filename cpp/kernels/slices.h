// How a reduction walks its input. None of it depends on a dtype or a kernel.
//
// A group is the set of elements that reduce to one value. A slice is one or more neighbouring
// groups, which a kernel can pass over several times while they are in the cache. A slice is cut
// into chunks that depend on its shape alone, so any number of threads gives the same bits.
#pragma once

#include <array>

#include "kernels/callback.h"
#include "kernels/registry.h"

namespace mxops {

// Some axes of a dense array, innermost first.
class Axes {
 public:
  struct Axis {
    int64_t extent = 1, stride = 0;
  };

  void append(Axis axis) {
    axes_[rank_++] = axis;
    count_ *= axis.extent;
  }

  [[nodiscard]] int64_t count() const { return count_; }
  [[nodiscard]] Axis innermost() const { return axes_[0]; }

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
  // Kept and reduced axes alternate, each at least 2 long, in fewer than 2^31 elements.
  std::array<Axis, 16> axes_{};
  int rank_ = 0;
  int64_t count_ = 1;
};

// The array as rows. In each, `breadth` groups lie side by side, with `run` elements of each.
struct Grouping {
  // From (extent, is reduced) per axis, outermost first.
  explicit Grouping(Integers axes);

  [[nodiscard]] bool has_runs() const { return run > 1; }
  [[nodiscard]] int64_t innermost() const { return has_runs() ? run : breadth; }

  int64_t run = 1;
  int64_t breadth = 1;
  Axes kept, reduced;  // Those that count the rows.
  int64_t size = 1;
};

// `rows` stretches of `length` elements, `stride` apart. With runs, each belongs to one group.
// Without, each has all the groups side by side, as many times over as they fit.
struct Panel {
  int64_t start, rows, stride, length;
};

// Takes a panel, and what the caller wants handed on with it.
using PanelTask = Callback<const Panel&, void*>;

struct Slice {
  static constexpr int kMaxWidth = 2112, kMaxWidthOfRuns = 64;
  static constexpr int kAtOnce = 4;  // A fold combines so many terms before it adds to a total.

  const Grouping* grouping;
  int width;          // How many groups.
  int copies;         // So many narrow rows are taken as one.
  int64_t chunk = 0;  // How many elements of each group a chunk has.
  int64_t start = 0;  // Of the first element in the array.
  int64_t group = 0;  // The first group's place in a reduced array.
  int threads = 1;

  [[nodiscard]] bool has_runs() const { return grouping->has_runs(); }
  [[nodiscard]] int64_t group_size() const { return grouping->run * grouping->reduced.count(); }

  // How far from an element lies the one to prefetch.
  [[nodiscard]] int64_t bytes_ahead(int64_t element_bytes) const;

  // How far the next slice lies, in elements. 0 if the cache would not hold it.
  [[nodiscard]] int64_t to_next() const;

  // Goes over elements [begin, end) of each group.
  void walk(int64_t begin, int64_t end, PanelTask task, void* state) const;
  // Goes over all of them, with the slice's threads.
  void walk(PanelTask task) const;
};

void for_each_slice(const Grouping& grouping, int threads, Callback<const Slice&> body);

}  // namespace mxops
