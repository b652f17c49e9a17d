// amax, mean and sum. With `broadcast`, the result has the input's shape.
#include "kernels/reduce.h"

#include "kernels/registry.h"

namespace mxops {
namespace {

// Writes reduce(slice) for all slices, once per group or over all its elements.
template <class S, class Reduce>
void reduce_forward(const Call& call, const Grouping& grouping, bool broadcast, Reduce reduce) {
  const S* x = call.input<S>(0);
  const Output<S> output(call, broadcast ? grouping.innermost() : 1);
  for_each_slice(grouping, call.threads, [=](const Slice& slice) {
    const auto result = reduce(slice);
    if (broadcast) {
      // The next slice is fetched meanwhile, or memory would be read and written in turns.
      const auto value = [x, ahead = slice.to_next() * int64_t{sizeof(S)}](auto v, Place place) {
        if (place.nth == 0) prefetch_ahead(x + place.index, ahead);
        return v;
      };
      spread<Compute<S>>(slice, output, value, result, kPlace);
    } else {
      put_groups(slice, output, result);
    }
  });
}

MXOPS_KERNEL(amax_forward, Numbers, const Grouping& grouping, bool broadcast) {
  const S* x = call.input<S>(0);
  reduce_forward<S>(call, grouping, broadcast,
                    [=](const Slice& slice) { return fold<Compute<S>>(slice, Max{}, kItself, x); });
}

MXOPS_KERNEL(amax_backward, Numbers, const Grouping& grouping, bool broadcast) {
  using C = Compute<S>;
  const S* g = call.input<S>(0);
  const S* x = call.input<S>(1);
  const S* y = call.input<S>(2);
  const Output<S> output(call, grouping.innermost());
  for_each_slice(grouping, call.threads, [=](const Slice& slice) {
    const auto is_top = [](auto v, auto top) { return v == top ? splat(C{1}) : 0; };
    const auto pick = [](auto v, auto top, auto hit, auto miss) { return v == top ? hit : miss; };
    const auto incoming =
        broadcast ? fold<Wide<S>>(slice, SumOf<S>{}, kItself, g) : load_groups<Wide<S>>(slice, g);
    const auto top = load_groups<C>(slice, y, broadcast);
    const auto ties = fold<C>(slice, Sum{}, is_top, x, top);
    const auto share =
        per_group<C>(slice, [&](int j) { return ties[j] == 0 ? 0 : incoming[j] / ties[j]; });
    // Nothing equals a maximum of NaN, and then the whole group's gradient is NaN.
    const auto others = per_group<C>(slice, [&](int j) { return std::isnan(top[j]) ? top[j] : 0; });
    spread<C>(slice, output, pick, x, top, share, others);
  });
}

// When broadcast, this is its own backward.
MXOPS_KERNEL(mean_forward, Floats, const Grouping& grouping, bool broadcast) {
  const S* x = call.input<S>(0);
  reduce_forward<S>(call, grouping, broadcast,
                    [=](const Slice& slice) { return mean(slice, kItself, x); });
}

MXOPS_KERNEL(mean_backward, Floats, const Grouping& grouping) {
  const S* g = call.input<S>(0);
  const Output<S> output(call, grouping.innermost());
  for_each_slice(grouping, call.threads, [=](const Slice& slice) {
    const auto incoming = load_groups<double>(slice, g);
    const auto size = static_cast<double>(slice.group_size());
    const auto share = per_group<Compute<S>>(slice, [&](int j) { return incoming[j] / size; });
    spread<Compute<S>>(slice, output, kItself, share);
  });
}

MXOPS_KERNEL(sum, Numbers, const Grouping& grouping) {
  const S* x = call.input<S>(0);
  reduce_forward<S>(call, grouping, false, [=](const Slice& slice) {
    const auto total = fold<Wide<S>>(slice, SumOf<S>{}, kItself, x);
    return per_group<Compute<S>>(slice, [&](int j) { return total[j]; });
  });
}

// Finishes the gradient of a broadcast input, from the terms that broadcast.h left in scratch.
MXOPS_KERNEL(sum_terms, Floats, const Grouping& grouping, int64_t start) {
  const auto* terms = static_cast<const Compute<S>*>(call.scratch) + start;
  const Output<S> output(call, 1);
  for_each_slice(grouping, call.threads, [=](const Slice& slice) {
    put_groups(slice, output, fold<double>(slice, SumOf<S>{}, kItself, terms));
  });
}

}  // namespace
}  // namespace mxops
