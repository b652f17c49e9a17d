#include "kernels/slices.h"

#include "kernels/parallel.h"

namespace mxops {
namespace {

constexpr int64_t kChunkElements = 1 << 14;
constexpr int64_t kMostPrefetched = 1 << 19;

// The largest power of two that is at most `limit`, or else 1.
int power_of_two_within(int64_t limit) {
  int power = 1;
  while (2L * power <= limit) power *= 2;
  return power;
}

// A slice must stay in the cache, so one of many rows is narrower. Few are best left whole.
int64_t full_width(const Grouping& grouping) {
  const int64_t rows = grouping.reduced.count();
  if (!grouping.has_runs()) {
    return rows < 64 && grouping.breadth <= Slice::kMaxWidth ? Slice::kMaxWidth : 960;
  }
  return power_of_two_within(
      std::min<int64_t>(Slice::kMaxWidthOfRuns, (rows == 1 ? 4096 : 1024) / grouping.run));
}

// Narrow rows that follow each other are joined, to fill the vectors.
int copies(const Grouping& grouping) {
  if (grouping.has_runs()) return 1;
  return power_of_two_within(
      std::min(256 / grouping.breadth, grouping.reduced.innermost().extent / Slice::kAtOnce / 2));
}

// Whole runs, or whole steps of a fold through the rows.
int64_t chunk_size(const Slice& slice) {
  const int64_t unit =
      slice.has_runs() ? slice.grouping->run : int64_t{Slice::kAtOnce} * slice.copies;
  const int64_t wanted = std::max(256L * slice.copies, kChunkElements / slice.width);
  return unit < wanted ? divide_up(wanted, unit) * unit : wanted;
}

}  // namespace

Grouping::Grouping(Integers axes) {
  for (int64_t at = axes.size - 2; at >= 0; at -= 2) {
    const int64_t extent = axes[at];
    const bool is_reduced = axes[at + 1] != 0;
    if (size == 1 || (!is_reduced && size == run)) {
      (is_reduced ? run : breadth) = extent;
    } else {
      (is_reduced ? reduced : kept).append({extent, size});
    }
    size *= extent;
  }
}

int64_t Slice::bytes_ahead(int64_t element_bytes) const {
  const int64_t stride = grouping->reduced.innermost().stride * element_bytes;
  // Far enough to reach the rows of the fold's next step, if there are several.
  if (!has_runs()) {
    return std::max(kPageBytes, group_size() > 2L * kAtOnce ? stride * copies * kAtOnce : 0);
  }
  // From a row of a few pages, a look along the array would often land in another slice.
  const int64_t row = width * grouping->run * element_bytes;
  return stride > 0 && row < 4 * kPageBytes ? divide_up(kPageBytes, row) * stride : 2 * kPageBytes;
}

int64_t Slice::to_next() const {
  if (width * group_size() > kMostPrefetched) return 0;
  return width < grouping->breadth ? width * grouping->run : grouping->kept.innermost().stride;
}

void Slice::walk(int64_t begin, int64_t end, PanelTask task, void* state) const {
  const auto [extent, stride] = grouping->reduced.innermost();
  const int64_t period = has_runs() ? grouping->run : extent;
  for (int64_t turn = begin == 0 ? 0 : begin / period; begin < end; ++turn) {
    const int64_t count = std::min(end, (turn + 1) * period) - begin;
    if (has_runs()) {
      const int64_t row = start + grouping->reduced.offset(turn);
      task({row + begin - turn * period, width, period, count}, state);
    } else {
      const int64_t first = start + grouping->reduced.offset(begin);
      const int64_t rest = count & (copies - 1);
      task({first, count >> __builtin_ctz(copies), copies * stride, int64_t{copies} * width},
           state);
      if (rest > 0) task({first + (count - rest) * stride, 1, 0, rest * width}, state);
    }
    begin += count;
  }
}

void Slice::walk(PanelTask task) const {
  const auto share = [&](int64_t begin, int64_t end) { walk(begin, end, task, nullptr); };
  if (threads == 1) {
    share(0, group_size());
  } else {
    parallel_for(group_size(), chunk, threads, share);
  }
}

void for_each_slice(const Grouping& grouping, int threads, Callback<const Slice&> body) {
  const int64_t width = std::min(full_width(grouping), grouping.breadth);
  const int64_t per_row = divide_up(grouping.breadth, width);
  const int64_t count = grouping.kept.count() * per_row;
  Slice first{&grouping, static_cast<int>(width), copies(grouping)};
  first.chunk = chunk_size(first);

  // Threads take whole slices when there are enough to go round, and otherwise share the chunks.
  threads = threads_for(grouping.size, threads);
  const bool share_chunks =
      count < 4L * threads && count % threads != 0 && first.group_size() > first.chunk;
  parallel_for(count, 1, share_chunks ? 1 : threads, [&](int64_t begin, int64_t end) {
    Slice slice = first;
    slice.threads = share_chunks ? threads : 1;
    for (int64_t row = begin / per_row, column = begin % per_row * width; begin < end; ++begin) {
      slice.start = grouping.kept.offset(row) + column * grouping.run;
      slice.group = row * grouping.breadth + column;
      slice.width = static_cast<int>(std::min(width, grouping.breadth - column));
      body(slice);
      column += width;
      if (column < grouping.breadth) continue;
      column = 0;
      ++row;
    }
  });
}

}  // namespace mxops
