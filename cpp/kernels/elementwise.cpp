// copy, fill, tanh, clip and round.
#include "kernels/elementwise.h"

#include "kernels/registry.h"
#include "simd/math.h"

namespace mxops {
namespace {

template <class S>
void copy(const Call& call) {
  map_unary<S>(call, [](auto x) { return x; });
}
MXOPS_KERNEL(copy, Numbers);

// reals: the value.
template <class S>
void fill(const Call& call) {
  const auto value = static_cast<Compute<S>>(call.reals[0]);
  map_elements<S>(call, [=] { return splat(value); });
}
MXOPS_KERNEL(fill, Numbers);

template <class S>
void tanh_forward(const Call& call) {
  map_unary<S>(call, [](auto x) { return tanh(x); });
}
MXOPS_KERNEL(tanh_forward, Floats);

template <class S>
void tanh_backward(const Call& call) {
  map_binary<S>(call, [](auto g, auto y) { return g * tanh_slope(y); });
}
MXOPS_KERNEL(tanh_backward, Floats);

// The bounds of an integer type follow the size in `integers`, since a double would round them.
template <class S>
Compute<S> bound(const Call& call, int side) {
  if constexpr (std::is_integral_v<S>) {
    return static_cast<Compute<S>>(call.integers[1 + side]);
  } else {
    return static_cast<Compute<S>>(call.reals[side]);
  }
}

template <class S>
void clip_forward(const Call& call) {
  const auto low = bound<S>(call, 0);
  const auto high = bound<S>(call, 1);
  map_unary<S>(call, [=](auto x) { return clamp(x, low, high); });
}
MXOPS_KERNEL(clip_forward, Numbers);

template <class S>
void clip_backward(const Call& call) {
  const auto low = bound<S>(call, 0);
  const auto high = bound<S>(call, 1);
  map_binary<S>(call, [=](auto g, auto x) { return clamp(x, low, high) == x ? g : 0; });
}
MXOPS_KERNEL(clip_backward, Numbers);

template <class S>
void round_even(const Call& call) {
  map_unary<S>(call, [](auto x) { return round_ties_even(x); });
}
MXOPS_KERNEL(round_even, Floats);

template <class S>
void round_away(const Call& call) {
  map_unary<S>(call, [](auto x) { return round_ties_away(x); });
}
MXOPS_KERNEL(round_away, Floats);

}  // namespace
}  // namespace mxops
