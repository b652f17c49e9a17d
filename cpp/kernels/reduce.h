// The passes that a kernel can make over a slice: fold it to one value per group, or spread a
// result over its elements. An operand is an array of the input's shape, a PerGroup, or a function
// of the Place.
#pragma once

#include <cmath>
#include <vector>

#include "kernels/combiners.h"
#include "kernels/output.h"
#include "kernels/parallel.h"
#include "kernels/repeats.h"
#include "kernels/slices.h"

namespace mxops {

constexpr auto kItself = [](auto x) { return x; };

// One value for each group of a slice. Lanes past the slice's width hold nothing of use.
template <class C>
struct alignas(kVectorBytes) PerGroup : std::array<C, Slice::kMaxWidth> {
  PerGroup() {}  // NOLINT(modernize-use-equals-default): that would let braces clear it all
};

// value(j) for each group j of the slice.
template <class C, class Value>
PerGroup<C> per_group(const Slice& slice, Value value) {
  PerGroup<C> groups;
  store(&groups[(slice.width - 1) / kLanes<C> * kLanes<C>], Vec<C>{});
#pragma omp simd
  for (int j = 0; j < slice.width; ++j) groups[j] = static_cast<C>(value(j));
  return groups;
}

// The slice's values in an array of the reduced shape, or in one that they were broadcast over.
template <class C, class S>
[[gnu::noinline]] PerGroup<C> load_groups(const Slice& slice, const S* array,
                                          bool broadcast = false) {
  const S* first = array + (broadcast ? slice.start : slice.group);
  PerGroup<C> groups;
  if (broadcast && slice.has_runs()) {
    const int64_t run = slice.grouping->run;
    for (int j = 0; j < slice.width; ++j) groups[j] = load_splat<C>(first + j * run)[0];
  } else {
    for_each_vector<C>(0, slice.width,
                       [&](int64_t j, int count) { store(&groups[j], load<C>(first + j, count)); });
  }
  return groups;
}

template <class S, class C>
[[gnu::noinline, gnu::flatten]] void put_groups(const Slice& slice, Output<S> reduced,
                                                const PerGroup<C>& groups) {
  for_each_vector<C>(0, slice.width, [&](int64_t j, int count) {
    reduced.put(slice.group + j, load<C>(&groups[j]), count);
  });
}

// A vector of `count` elements of the array.
struct Place {
  int64_t index;
  int64_t group;  // That of its first lane, counting through the slice's copies.
  int count;
  int nth = 0;  // Among those that are read in one step, if they follow each other.
};

// An operand that tells f where it is, so that a fold can also write as it goes.
constexpr auto kPlace = [](Place place) { return place; };

// Any operand as a function of the Place.
template <class C, bool HasRuns, class F>
F reader(const Slice& /*slice*/, const F& function) {
  return function;
}

template <class C, bool HasRuns, class S>
auto reader(const Slice& slice, const S* array) {
  return [array, ahead = slice.bytes_ahead(sizeof(S))](Place place) {
    if (place.nth * sizeof(Stored<S, C>) % kLineBytes == 0) {
      prefetch_ahead(array + place.index, ahead);
    }
    return load<C>(array + place.index, place.count);
  };
}

// `room` lasts until the end of the caller's statement.
template <class C, bool HasRuns>
auto reader(const Slice& slice, const PerGroup<C>& groups, PerGroup<C>&& room = {}) {
  const bool is_copied = !HasRuns && slice.copies > 1;
  if (is_copied) repeat_block(room.data(), groups.data(), slice.width, slice.copies);
  return [values = is_copied ? room.data() : groups.data()](Place place) {
    return HasRuns ? splat(values[place.group]) : load<C>(values + place.group);
  };
}

template <class F, class... Reader>
auto bind(F f, Reader... readers) {
  return [=](Place place) { return f(readers(place)...); };
}

// Folds `Count` vectors into one that has an equal share of its lanes for each. Two vectors share
// each step, which is why short runs are cheap.
template <int Count, class C, class Combine>
Vec<C> fold_vectors(const C* first, Combine combine) {
  if constexpr (Count == 1) {
    return load<C>(first);
  } else {
    const auto half = [&](int nth) {
      return fold_vectors<Count / 2>(first + nth * Count / 2 * kLanes<C>, combine);
    };
    const auto parts = deinterleave(std::array{half(0), half(1)});
    return combine(parts[0], parts[1]);
  }
}

// Turns the totals of fold_runs() or fold_columns() into a value for each group, in a fixed order.
template <class C, class Combine>
void finish_totals(const Slice& slice, Combine combine, C* totals) {
  if (slice.copies > 1) fold_block(totals, slice.width, slice.copies, combine);
  if (!slice.has_runs()) return;
  for (int64_t j = slice.width; j % kLanes<C> != 0; ++j) store(totals + j * kLanes<C>, Vec<C>{});
  for (int64_t j = 0; j < slice.width; j += kLanes<C>) {
    store(totals + j, fold_vectors<kLanes<C>>(totals + j * kLanes<C>, combine));
  }
}

constexpr int kStepsOfShortChunk = 16;

// Combining the chunks pairwise keeps the rounding error of a long sum logarithmic.
template <class C, class Combine>
[[gnu::noinline, gnu::flatten]] PerGroup<C> fold_chunks(const Slice& slice, PanelTask task) {
  const Combine combine;
  const int64_t size = slice.group_size();
  const int64_t step = int64_t{Slice::kAtOnce} * (slice.has_runs() ? kLanes<double> : slice.copies);
  const int64_t chunk = Combine::kShortChunks ? kStepsOfShortChunk * step : slice.chunk;
  const int64_t lanes =
      kLanes<C> *
      (slice.has_runs() ? slice.width : divide_up(int64_t{slice.width} * slice.copies, kLanes<C>));
  const auto fold_chunk = [&](int64_t begin, C* totals) {
    const Vec<C> identity = splat(Combine::template kIdentity<C>);
    for (int64_t i = 0; i < lanes; i += kLanes<C>) store(totals + i, identity);
    slice.walk(begin, std::min(size, begin + chunk), task, totals);
  };

  PerGroup<C> groups;
  if (size <= chunk) {
    fold_chunk(0, groups.data());
  } else {
    const int64_t chunks = divide_up(size, chunk);
    std::vector<C> partial(chunks * lanes);
    parallel_for(chunks, 1, slice.threads, [&](int64_t begin, int64_t end) {
      for (int64_t c = begin; c < end; ++c) fold_chunk(c * chunk, &partial[c * lanes]);
    });
    fold_block(partial.data(), lanes, chunks, combine);
    std::copy_n(partial.data(), lanes, groups.data());
  }
  finish_totals(slice, combine, groups.data());
  return groups;
}

// Combines at(0) to at(Slice::kAtOnce - 1), which it asks for in that order.
template <class Combine, class At>
auto combine_step(Combine combine, At at) {
  const std::array<decltype(at(0)), Slice::kAtOnce> terms{at(0), at(1), at(2), at(3)};
  return combine(combine(terms[0], terms[1]), combine(terms[2], terms[3]));
}

// The task that takes a panel's terms into a vector of totals for each group.
template <class C, class Combine, class Term>
auto fold_runs(Combine combine, Term term) {
  return [=](const Panel& given, void* state) {
    constexpr int64_t kStep = Slice::kAtOnce * kLanes<C>;
    const Panel panel = given;
    const int tail = static_cast<int>(panel.length) & (kLanes<C> - 1);
    const int64_t whole = panel.length - tail;
    const int64_t in_steps = whole & -kStep;
    C* totals = static_cast<C*>(state);
    for (int64_t j = 0, run = panel.start; j < panel.rows; ++j, run += panel.stride) {
      Vec<C> total = load<C>(totals + j * kLanes<C>);
      for (int64_t i = run; i < run + in_steps; i += kStep) {
        const auto at = [&](int k) { return term({i + k * kLanes<C>, j, kLanes<C>, k}); };
        total = combine(total, combine_step(combine, at));
      }
      for (int64_t i = run + in_steps; i < run + whole; i += kLanes<C>) {
        total = combine(total, term({i, j, kLanes<C>}));
      }
      if (tail > 0) {
        const Vec<C> identity = splat(Combine::template kIdentity<C>);
        total = combine(total, first_lanes(term({run + whole, j, tail}), tail, identity));
      }
      store(totals + j * kLanes<C>, total);
    }
  };
}

// The same into one row of totals.
template <class C, class Combine, class Term>
auto fold_columns(Combine combine, Term term) {
  return [=](const Panel& given, void* state) {
    const Panel panel = given;
    const int tail = static_cast<int>(panel.length) & (kLanes<C> - 1);
    const int64_t whole = panel.length - tail;
    C* totals = static_cast<C*>(state);
    const auto take = [&](int64_t j, Vec<C> v) {
      store(totals + j, combine(load<C>(totals + j), v));
    };
    for (int64_t row = 0; row < panel.rows; row += Slice::kAtOnce) {
      const int64_t rows = std::min<int64_t>(Slice::kAtOnce, panel.rows - row);
      const auto at = [&](int64_t k, int64_t j, int count = kLanes<C>) {
        return term({panel.start + (row + k) * panel.stride + j, j, count});
      };
      for (int64_t j = 0; rows == Slice::kAtOnce && j < whole; j += kLanes<C>) {
        take(j, combine_step(combine, [&](int k) { return at(k, j); }));
      }
      for (int64_t k = 0; rows < Slice::kAtOnce && k < rows; ++k) {
        for (int64_t j = 0; j < whole; j += kLanes<C>) take(j, at(k, j));
      }
      if (tail == 0) continue;
      const Vec<C> identity = splat(Combine::template kIdentity<C>);
      Vec<C> rest = identity;
      for (int64_t k = 0; k < rows; ++k) rest = combine(rest, at(k, whole, tail));
      take(whole, first_lanes(rest, tail, identity));
    }
  };
}

// Combines f(operands...) over each group, on vectors of C.
template <class C, class Combine, class F, class... Operand>
PerGroup<C> fold(const Slice& slice, Combine combine, F f, const Operand&... operands) {
  if (slice.has_runs()) {
    return fold_chunks<C, Combine>(
        slice, fold_runs<C>(combine, bind(f, reader<C, true>(slice, operands)...)));
  }
  return fold_chunks<C, Combine>(
      slice, fold_columns<C>(combine, bind(f, reader<C, false>(slice, operands)...)));
}

// The task that writes a panel's values.
template <class C, bool HasRuns, class S, class Value>
auto write_panel(Output<S> output, Value value) {
  return [=](const Panel& given, void* /*state*/) {
    const Panel panel = given;
    for (int64_t row = 0, first = panel.start; row < panel.rows; ++row, first += panel.stride) {
      output.template fill<C>(first, panel.length, [&](int64_t i, int count, int nth) {
        return value({i, HasRuns ? row : i - first, count, nth});
      });
    }
  };
}

// output = f(operands...) at each element of the slice, on vectors of C.
template <class C, class S, class F, class... Operand>
void spread(const Slice& slice, Output<S> output, F f, const Operand&... operands) {
  if (slice.has_runs()) {
    slice.walk(write_panel<C, true>(output, bind(f, reader<C, true>(slice, operands)...)));
  } else {
    slice.walk(write_panel<C, false>(output, bind(f, reader<C, false>(slice, operands)...)));
  }
}

template <class Test>
bool any_group(const Slice& slice, Test test) {
  bool found = false;
  for (int j = 0; j < slice.width; ++j) found |= test(j);
  return found;
}

// The mean of f(x) over each group. It is finite whenever the terms are.
template <class F, class S>
PerGroup<Compute<S>> mean(const Slice& slice, F f, const S* x) {
  const auto size = static_cast<double>(slice.group_size());
  const auto sum = fold<double>(slice, SumOf<S>{}, f, x);
  if constexpr (std::is_same_v<S, double>) {
    if (any_group(slice, [&](int j) { return !std::isfinite(sum[j]); })) {
      constexpr double kShrink = 0x1p-32;
      const auto shrunk =
          fold<double>(slice, SumOf<S>{}, [f](auto v) { return f(v) * kShrink; }, x);
      return per_group<S>(slice, [&](int j) {
        return std::isfinite(sum[j]) ? sum[j] / size : shrunk[j] / size / kShrink;
      });
    }
  }
  return per_group<Compute<S>>(slice, [&](int j) { return sum[j] / size; });
}

}  // namespace mxops
