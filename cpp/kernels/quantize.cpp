// DoReFa's quantizers, with 2^bits - 1 steps, and sign. The gradients of sign and of activations
// are clip's.
#include "kernels/elementwise.h"
#include "kernels/reduce.h"
#include "kernels/registry.h"
#include "simd/math.h"

namespace mxops {
namespace {

constexpr auto kMagnitude = [](auto x) { return abs(x); };

// The nearest of steps + 1 even levels from -1 to 1, for x in that range, nudged by `offset` steps.
template <class V>
V signed_level(V x, Lane<V> steps, V offset = V{}) {
  constexpr Lane<V> kHalf = 0.5;
  const V step = round_small(clamp((x * kHalf + kHalf) * steps + offset, 0, steps));
  return (step + step - steps) / steps;
}

MXOPS_KERNEL(sign_forward, Floats, int64_t size) {
  map_unary<S>(call, size, [](auto x) { return binary_sign(x); });
}

MXOPS_KERNEL(quantize_activation, Floats, int64_t size, Compute<S> steps) {
  map_unary<S>(call, size, [=](auto x) { return round_small(clamp(x, 0, 1) * steps) / steps; });
}

MXOPS_KERNEL(binarize_weight, Floats, const Grouping& grouping) {
  const S* w = call.input<S>(0);
  const Output<S> output(call, grouping.inner);
  for_each_slice(grouping, call.threads, [=](const auto& slice) {
    const auto binarize = [](auto v, auto scale) { return binary_sign(v) * scale; };
    spread<Compute<S>>(slice, output, binarize, w, mean(slice, kMagnitude, w));
  });
}

// max |tanh(w)|, or 1 if that is 0. tanh rises, so it is only needed of the largest weight.
template <class Slice, class S>
auto tanh_range(const Slice& slice, const S* w) {
  using C = Compute<S>;
  const auto top = fold<C>(slice, Max{}, kMagnitude, w);
  return per_group<C>(slice, [&](int j) { return top[j] == 0 ? 1 : tanh(splat(top[j]))[0]; });
}

MXOPS_KERNEL(quantize_weight_forward, Floats, const Grouping& grouping, Compute<S> steps) {
  const S* w = call.input<S>(0);
  const Output<S> output(call, grouping.inner);
  for_each_slice(grouping, call.threads, [=](const auto& slice) {
    const auto quantize = [=](auto v, auto range) { return signed_level(tanh(v) / range, steps); };
    spread<Compute<S>>(slice, output, quantize, w, tanh_range(slice, w));
  });
}

MXOPS_KERNEL(quantize_weight_backward, Floats, const Grouping& grouping) {
  const S* g = call.input<S>(0);
  const S* w = call.input<S>(1);
  const Output<S> output(call, grouping.inner);
  for_each_slice(grouping, call.threads, [=](const auto& slice) {
    const auto gradient = [](auto incoming, auto v, auto range) {
      return incoming * tanh_slope(tanh(v)) / range;
    };
    spread<Compute<S>>(slice, output, gradient, g, w, tanh_range(slice, w));
  });
}

// An operand that is uniform in (-1/2, 1/2). It is a hash of the seed and the element's index, so
// it does not matter which thread asks.
struct Noise {
  uint64_t seed;
};

// The constants are those of MurmurHash3's finalizer.
template <class V>
V scramble(V bits) {
  bits = (bits ^ bits >> 16) * 0x85ebca6bU;
  bits = (bits ^ bits >> 13) * 0xc2b2ae35U;
  return bits ^ bits >> 16;
}

template <class C>
Vec<C> read(Noise noise, int64_t index, int64_t /*column*/, int /*count*/) {
  using Bits = Vec<uint32_t, kLanes<C>>;
  const Bits first = scramble(lane_numbers<Bits>() + static_cast<uint32_t>(index + noise.seed));
  const Bits second = scramble(first ^ static_cast<uint32_t>(noise.seed >> 32));
  const auto odd = bit_cast<Vec<int32_t, kLanes<C>>>(second) >> 8 | 1;
  return convert<Vec<C>>(odd) * C{0x1p-24};
}

MXOPS_KERNEL(quantize_gradient, Floats, const Grouping& grouping, Compute<S> steps) {
  using C = Compute<S>;
  const Noise noise{call.seed};
  const S* g = call.input<S>(0);
  const Output<S> output(call, grouping.inner);
  for_each_slice(grouping, call.threads, [=](const auto& slice) {
    const auto quantize = [=](auto v, auto top, auto offset) {
      return top == 0 ? 0 : top * signed_level(v / top, steps, offset);
    };
    spread<C>(slice, output, quantize, g, fold<C>(slice, Max{}, kMagnitude, g), noise);
  });
}

}  // namespace
}  // namespace mxops
