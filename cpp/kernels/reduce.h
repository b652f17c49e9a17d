// The passes that a kernel can make over a slice: fold it to one value per group, or spread a
// result over its elements. An operand is an array of the input's shape or a PerGroup.
#pragma once

#include <cmath>
#include <vector>

#include "kernels/output.h"
#include "kernels/slices.h"

namespace mxops {

struct Sum {
  static constexpr bool kShortChunks = false;

  template <class C>
  static constexpr C kIdentity = 0;

  template <class V>
  V operator()(V a, V b) const {
    return add(a, b);
  }
};

// For terms that are summed in their own type: few are added in sequence.
struct PairwiseSum : Sum {
  static constexpr bool kShortChunks = true;
};

// Doubles have no wider type to be summed in.
template <class S>
using SumOf = std::conditional_t<std::is_same_v<S, double>, PairwiseSum, Sum>;

struct Max {
  static constexpr bool kShortChunks = false;

  template <class C>
  static constexpr C kIdentity =
      std::is_integral_v<C> ? std::numeric_limits<C>::min() : -std::numeric_limits<C>::infinity();

  template <class V>
  V operator()(V a, V b) const {
    return maximum(a, b);
  }
};

constexpr auto kItself = [](auto x) { return x; };

// One value for each group of a slice. Lanes past the slice's width hold nothing of use.
template <class C, class Slice>
struct PerGroup : std::array<C, Slice::kMaxWidth> {};

template <class C>
Vec<C> read(const PerGroup<C, Runs>& groups, int64_t /*index*/, int64_t group, int /*count*/) {
  return splat(groups[group]);
}

template <class C>
Vec<C> read(const PerGroup<C, Columns>& groups, int64_t /*index*/, int64_t group, int /*count*/) {
  return load<C>(&groups[group]);
}

// An operand that tells f where it is, so that a fold can also write as it goes.
struct Place {
  int64_t index = 0;
  int count = 0;
};

template <class C>
Place read(Place /*unused*/, int64_t index, int64_t /*column*/, int count) {
  return {index, count};
}

// value(j) for each group j of the slice.
template <class C, class Slice, class Value>
PerGroup<C, Slice> per_group(const Slice& slice, Value value) {
  PerGroup<C, Slice> groups;
  store(&groups[(slice.width - 1) / kLanes<C> * kLanes<C>], Vec<C>{});
#pragma omp simd
  for (int j = 0; j < slice.width; ++j) groups[j] = static_cast<C>(value(j));
  return groups;
}

// The slice's values in an array of the reduced shape, or in one that they were broadcast over.
template <class C, class Slice, class S>
PerGroup<C, Slice> load_groups(const Slice& slice, const S* array, bool broadcast = false) {
  const S* first = array + (broadcast ? slice.start : slice.group);
  PerGroup<C, Slice> groups;
  if (broadcast && slice.group_stride() > 1) {
    for (int j = 0; j < slice.width; ++j)
      groups[j] = load<C>(first + j * slice.group_stride(), 1)[0];
  } else {
    for_each_vector<C>(0, slice.width,
                       [&](int64_t j, int count) { store(&groups[j], load<C>(first + j, count)); });
  }
  return groups;
}

template <class Slice, class S, class C>
void put_groups(const Slice& slice, const Output<S>& reduced, const PerGroup<C, Slice>& groups) {
  for_each_vector<C>(0, slice.width, [&](int64_t j, int count) {
    reduced.put(slice.group + j, load<C>(&groups[j]), count);
  });
}

template <class Combine, class Slice>
int64_t chunk_size(const Slice& slice) {
  return Combine::kShortChunks ? Slice::kShortChunk : slice.chunk_size();
}

// Combining the chunks pairwise keeps the rounding error of a long sum logarithmic.
template <class C, class Slice, class Combine, class Term>
[[gnu::noinline]] void fold_chunks(Slice slice, Combine combine, Term term, C* result) {
  const int64_t chunk = chunk_size<Combine>(slice);
  const int64_t chunks = divide_up(slice.group_size(), chunk);
  const int64_t stride = divide_up(slice.width, kLanes<C>) * kLanes<C>;
  std::vector<C> storage(chunks * stride);
  C* partial = storage.data();
  parallel_for(chunks, 1, slice.threads, [=](int64_t begin, int64_t end) {
    for (int64_t c = begin; c < end; ++c) {
      const int64_t last = std::min(slice.group_size(), (c + 1) * chunk);
      slice.fold(c * chunk, last, combine, term, partial + c * stride);
    }
  });
  for (int64_t gap = 1; gap < chunks; gap *= 2) {
    for (int64_t c = 0; c + gap < chunks; c += 2 * gap) {
      for (C* at = partial + c * stride; at < partial + (c + 1) * stride; at += kLanes<C>) {
        store(at, combine(load<C>(at), load<C>(at + gap * stride)));
      }
    }
  }
  std::copy_n(partial, std::min<int64_t>(stride, Slice::kMaxWidth), result);
}

// f(operands...) as a function of position. Small operands are held by value, to stay in registers.
template <class C, class Slice, class F, class... Operand>
auto bind(const Slice& slice, F f, const Operand&... operands) {
  const auto hold = [&slice](const auto& operand) {
    if constexpr (std::is_pointer_v<std::decay_t<decltype(operand)>>) {
      const int64_t ahead = slice.bytes_ahead(sizeof *operand);
      return [operand, ahead](int64_t index, int64_t /*group*/, int count) {
        prefetch_ahead(operand + index, ahead);
        return load<C>(operand + index, count);
      };
    } else if constexpr (sizeof operand <= 2 * sizeof(void*)) {
      return [operand](auto... position) { return read<C>(operand, position...); };
    } else {
      return [&operand](auto... position) { return read<C>(operand, position...); };
    }
  };
  return [f](auto... held) {
    return [f, held...](int64_t index, int64_t column, int count) {
      return f(held(index, column, count)...);
    };
  }(hold(operands)...);
}

// Combines f(operands...) over each group, on vectors of C.
template <class C, class Slice, class Combine, class F, class... Operand>
PerGroup<C, Slice> fold(const Slice& slice, Combine combine, F f, const Operand&... operands) {
  PerGroup<C, Slice> groups;
  if (slice.group_size() <= chunk_size<Combine>(slice)) {
    slice.fold(0, slice.group_size(), combine, bind<C>(slice, f, operands...), groups.data());
  } else {
    fold_chunks(slice, combine, bind<C>(slice, f, operands...), groups.data());
  }
  return groups;
}

template <class Slice, class Body>
[[gnu::noinline]] void share_chunks(Slice slice, Body body) {
  parallel_for(slice.group_size(), slice.chunk_size(), slice.threads, body);
}

// output = f(operands...) at each element of the slice, on vectors of C.
template <class C, class Slice, class S, class F, class... Operand>
void spread(const Slice& slice, Output<S> output, F f, const Operand&... operands) {
  const auto write = [slice, output, value = bind<C>(slice, f, operands...)](int64_t begin,
                                                                             int64_t end) {
    slice.template visit<C>(begin, end, [&](int64_t index, int64_t column, int count) {
      output.put(index, value(index, column, count), count);
    });
  };
  if (slice.threads == 1) {
    write(0, slice.group_size());
  } else {
    share_chunks(slice, write);
  }
}

template <class Slice, class Test>
bool any_group(const Slice& slice, Test test) {
  bool found = false;
  for (int j = 0; j < slice.width; ++j) found |= test(j);
  return found;
}

// The mean of f(x) over each group. It is finite whenever the terms are.
template <class Slice, class F, class S>
PerGroup<Compute<S>, Slice> mean(const Slice& slice, F f, const S* x) {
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
