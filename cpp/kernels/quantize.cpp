// DoReFa's quantizers, with 2^bits - 1 steps, and sign. The gradients of sign and of activations
// are clip's.
#include "kernels/elementwise.h"
#include "kernels/reduce.h"
#include "kernels/registry.h"
#include "simd/math.h"

namespace mxops {
namespace {

constexpr auto kMagnitude = [](auto x) { return abs(x); };

// The nearest of steps + 1 even levels from -1 to 1, for x in that range.
template <class V>
V signed_level(V x, Lane<V> steps) {
  const V half = splat(Lane<V>{0.5});
  const V step = round_small(multiply_add(x, half, half) * steps);
  return multiply_add(step, splat(Lane<V>{2}), splat(-steps)) / steps;
}

MXOPS_KERNEL(sign_forward, Floats, int64_t size) {
  map_unary<S>(call, size, [](auto x) { return binary_sign(x); });
}

MXOPS_KERNEL(quantize_activation, Floats, int64_t size, Compute<S> steps) {
  map_unary<S>(call, size, [=](auto x) { return round_small(clamp(x, 0, 1) * steps) / steps; });
}

MXOPS_KERNEL(binarize_weight, Floats, const Grouping& grouping) {
  const S* w = call.input<S>(0);
  const Output<S> output(call, grouping.innermost());
  for_each_slice(grouping, call.threads, [=](const Slice& slice) {
    const auto binarize = [](auto v, auto scale) { return binary_sign(v) * scale; };
    spread<Compute<S>>(slice, output, binarize, w, mean(slice, kMagnitude, w));
  });
}

// max |tanh(w)|, or 1 if that is 0. tanh rises, so it is only needed of the largest weight.
template <class S>
auto tanh_range(const Slice& slice, const S* w) {
  using C = Compute<S>;
  const auto top = fold<C>(slice, Max{}, kMagnitude, w);
  return per_group<C>(slice, [&](int j) { return top[j] == 0 ? 1 : tanh(splat(top[j]))[0]; });
}

// Two bits have one boundary on either side of zero. Taking it back through tanh spares every
// weight its own.
template <class S>
void quantize_to_two_bits(const Slice& slice, Output<S> output, const S* w) {
  using C = Compute<S>;
  const auto ranges = tanh_range(slice, w);
  const auto boundaries = per_group<C>(slice, [&](int j) {
    const double range = std::max<double>(ranges[j], 1e-9);  // Below that, tanh is the identity.
    return std::atanh(range * 2 / 3) / range;
  });
  const auto quantize = [](auto v, auto range, auto boundary) {
    // What signed_level() takes for zero.
    constexpr C kLostInRounding = std::numeric_limits<C>::epsilon() / 4;
    const auto scaled = v / range;
    const auto size = abs(scaled) > boundary ? splat(C{1}) : splat(C{1} / 3);
    return binary_sign(scaled + kLostInRounding) * size;
  };
  spread<C>(slice, output, quantize, w, ranges, boundaries);
}

MXOPS_KERNEL(quantize_weight_forward, Floats, const Grouping& grouping, Compute<S> steps) {
  const S* w = call.input<S>(0);
  const Output<S> output(call, grouping.innermost());
  for_each_slice(grouping, call.threads, [=](const Slice& slice) {
    if (steps == 3) return quantize_to_two_bits(slice, output, w);
    const auto quantize = [=](auto v, auto range) { return signed_level(tanh(v) / range, steps); };
    spread<Compute<S>>(slice, output, quantize, w, tanh_range(slice, w));
  });
}

MXOPS_KERNEL(quantize_weight_backward, Floats, const Grouping& grouping) {
  const S* g = call.input<S>(0);
  const S* w = call.input<S>(1);
  const Output<S> output(call, grouping.innermost());
  for_each_slice(grouping, call.threads, [=](const Slice& slice) {
    const auto gradient = [](auto incoming, auto v, auto range) {
      return incoming * tanh_slope(tanh(v)) / range;
    };
    spread<Compute<S>>(slice, output, gradient, g, w, tanh_range(slice, w));
  });
}

// Uniform in (-1/2, 1/2). It is a hash of the seed and the element's index, so it does not matter
// which thread asks: MurmurHash3's finalizer, with half the seed added before it and half mixed
// into its middle.
template <class C>
Vec<C> noise_at(int64_t index, uint64_t seed) {
  auto bits = lane_numbers<Vec<uint32_t, kLanes<C>>>() + static_cast<uint32_t>(index + seed);
  bits = (bits ^ bits >> 16) * 0x85ebca6bU;
  bits = (bits ^ bits >> 13 ^ static_cast<uint32_t>(seed >> 32)) * 0xc2b2ae35U;
  bits ^= bits >> 16;
  const auto odd = bit_cast<Vec<int32_t, kLanes<C>>>(bits) >> 8 | 1;
  return convert<Vec<C>>(odd) * C{0x1p-24};
}

MXOPS_KERNEL(quantize_gradient, Floats, const Grouping& grouping, Compute<S> steps) {
  using C = Compute<S>;
  const C half = steps / 2;
  const C unit = 1 / steps;  // Times steps, it is exactly 1 at every width.
  const auto noise = [seed = call.seed](Place place) { return noise_at<C>(place.index, seed); };
  const S* g = call.input<S>(0);
  const Output<S> output(call, grouping.innermost());
  for_each_slice(grouping, call.threads, [=](const Slice& slice) {
    const auto tops = fold<C>(slice, Max{}, kMagnitude, g);
    const auto divisors = per_group<C>(slice, [&](int j) { return tops[j] == 0 ? 1 : tops[j]; });
    const auto quantize = [=](auto v, auto top, auto divisor, auto offset) {
      const auto nudged = multiply_add(v / divisor, splat(half), offset + half);
      const auto level = round_signed_small(steps < nudged ? splat(steps) : nudged);
      return multiply_add(level, splat(C{2}), splat(-steps)) * unit * top;
    };
    spread<C>(slice, output, quantize, g, tops, divisors, noise);
  });
}

}  // namespace
}  // namespace mxops
