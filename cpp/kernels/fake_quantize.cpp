// The quantizer with a learned step. Each group of the grouping has its own step. With `binary`
// the levels are `low` and `high` alone, -1 and 1, and otherwise all whole numbers between them.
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
template <class S>
auto valid_steps(const Slice& slice, const S* steps) {
  using C = Compute<S>;
  const auto given = load_groups<C>(slice, steps);
  return per_group<C>(
      slice, [&](int j) { return given[j] > 0 ? given[j] : std::numeric_limits<C>::quiet_NaN(); });
}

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

}  // namespace
}  // namespace mxops
