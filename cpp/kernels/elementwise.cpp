// copy, fill, tanh, clip and round.
#include "kernels/elementwise.h"

#include "kernels/registry.h"
#include "simd/math.h"

namespace mxops {
namespace {

MXOPS_KERNEL(copy, Numbers, int64_t size) {
  map_unary<S>(call, size, [](auto x) { return x; });
}

MXOPS_KERNEL(fill, Numbers, int64_t size, Compute<S> value) {
  map_elements<S>(call, size, [=] { return splat(value); });
}

MXOPS_KERNEL(tanh_forward, Floats, int64_t size) {
  if constexpr (kIsHalf<S>) {
    map_unary<S>(call, size, [](auto x) { return tanh_for_half(x); });
  } else {
    map_unary<S>(call, size, [](auto x) { return tanh(x); });
  }
}

MXOPS_KERNEL(tanh_backward, Floats, int64_t size) {
  map_binary<S>(call, size, [](auto g, auto y) { return g * tanh_slope(y); });
}

MXOPS_KERNEL(clip_forward, Numbers, int64_t size, Compute<S> low, Compute<S> high) {
  map_unary<S>(call, size, [=](auto x) { return clamp(x, low, high); });
}

MXOPS_KERNEL(clip_backward, Numbers, int64_t size, Compute<S> low, Compute<S> high) {
  map_binary<S>(call, size, [=](auto g, auto x) { return clamp(x, low, high) == x ? g : 0; });
}

MXOPS_KERNEL(round_even, Floats, int64_t size) {
  map_unary<S>(call, size, [](auto x) { return round_ties_even(x); });
}

MXOPS_KERNEL(round_away, Floats, int64_t size) {
  map_unary<S>(call, size, [](auto x) { return round_ties_away(x); });
}

}  // namespace
}  // namespace mxops
