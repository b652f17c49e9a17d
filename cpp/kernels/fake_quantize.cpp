// The quantizers with a learned step.
#include "kernels/reduce.h"
#include "kernels/registry.h"
#include "simd/math.h"

namespace mxops {
namespace {

template <class V>
V level(V clipped, bool binary) {
  return binary ? binary_sign(clipped) : round_signed_small(clipped);
}

// NaN for a step that is not positive.
template <class C>
C valid(C step) {
  return step > 0 ? step : std::numeric_limits<C>::quiet_NaN();
}

template <class S>
auto valid_steps(const Slice& slice, const S* steps) {
  const auto given = load_groups<Compute<S>>(slice, steps);
  return per_group<Compute<S>>(slice, [&](int j) { return valid(given[j]); });
}

// Each group of the grouping has its own step. With `binary` the levels are `low` and `high` alone,
// -1 and 1, and otherwise all whole numbers between them.
MXOPS_KERNEL(fake_quantize_forward, Floats, const Grouping& grouping, Compute<S> low,
             Compute<S> high, bool binary) {
  const S* x = call.input<S>(0);
  const S* steps = call.input<S>(1);
  const Output<S> output(call, grouping.innermost());
  for_each_slice(grouping, call.threads, [=](const Slice& slice) {
    const auto quantize = [=](auto v, auto step) {
      return level(clamp(v / step, low, high), binary) * step;
    };
    spread<Compute<S>>(slice, output, quantize, x, valid_steps(slice, steps));
  });
}

// One pass writes the gradient of x and sums that of the step.
MXOPS_KERNEL(fake_quantize_backward, Floats, const Grouping& grouping, Compute<S> low,
             Compute<S> high, bool binary) {
  const S* g = call.input<S>(0);
  const S* x = call.input<S>(1);
  const S* steps = call.input<S>(2);
  const Output<S> of_x(call, grouping.innermost(), 0);
  const Output<S> of_step(call, 1, 1);
  for_each_slice(grouping, call.threads, [=](const Slice& slice) {
    const auto both = [=](auto incoming, auto v, auto step, Place place) {
      const auto scaled = v / step;
      const auto clipped = clamp(scaled, low, high);
      const auto is_inside = clipped == scaled;
      if (of_x.is_wanted()) of_x.put(place.index, is_inside ? incoming : 0, place.count);
      return incoming * (level(clipped, binary) - (is_inside ? clipped : 0));
    };
    const auto sums =
        fold<Compute<S>>(slice, PairwiseSum{}, both, g, x, valid_steps(slice, steps), kPlace);
    if (of_step.is_wanted()) put_groups(slice, of_step, sums);
  });
}

// Each group has its own lowest level, and all have one step.
MXOPS_KERNEL(fake_quantize_channels_forward, Floats, const Grouping& grouping, Compute<S> top) {
  using C = Compute<S>;
  const S* x = call.input<S>(0);
  const C step = valid(load_splat<C>(call.input<S>(1))[0]);
  const S* lows = call.input<S>(2);
  const Output<S> output(call, grouping.innermost());
  for_each_slice(grouping, call.threads, [=](const Slice& slice) {
    const auto quantize = [=](auto v, auto low) {
      return round_signed_small(clamp(v / step - low, 0, top) + low) * step;
    };
    spread<C>(slice, output, quantize, x, load_groups<C>(slice, lows));
  });
}

// It leaves each group's part of the step's gradient in the scratch.
MXOPS_KERNEL(fake_quantize_channels_backward, Floats, const Grouping& grouping, Compute<S> top) {
  using C = Compute<S>;
  const S* g = call.input<S>(0);
  const S* x = call.input<S>(1);
  const C step = valid(load_splat<C>(call.input<S>(2))[0]);
  const S* lows = call.input<S>(3);
  const Output<S> of_x(call, grouping.innermost(), 0);
  const Output<S> of_lows(call, 1, 2);
  C* of_step = static_cast<C*>(call.scratch);
  for_each_slice(grouping, call.threads, [=](const Slice& slice) {
    const auto own = load_groups<C>(slice, lows);
    const auto both = [=](auto incoming, auto v, auto low, Place place) {
      const auto scaled = v / step;
      const auto code = clamp(scaled - low, 0, top);
      const auto is_inside = code == scaled - low;
      if (of_x.is_wanted()) of_x.put(place.index, is_inside ? incoming : 0, place.count);
      return incoming * (round_signed_small(code + low) - (is_inside ? scaled : 0));
    };
    const auto sums = fold<C>(slice, PairwiseSum{}, both, g, x, own, kPlace);
    std::copy_n(sums.data(), slice.width, of_step + slice.group);
    if (!of_lows.is_wanted()) return;
    const auto if_clipped = [=](auto incoming, auto v, auto low) {
      const auto code = v / step - low;
      return clamp(code, 0, top) == code ? 0 : incoming * step;
    };
    put_groups(slice, of_lows, fold<C>(slice, PairwiseSum{}, if_clipped, g, x, own));
  });
}

}  // namespace
}  // namespace mxops
