// L1 and L2 norms.
#include "kernels/reduce.h"
#include "kernels/registry.h"
#include "simd/math.h"

namespace mxops {
namespace {

// The L2 norm of a group is root / scale, where scale is a power of two.
struct Length {
  // Squares of narrower types always fit a double. Those of doubles may need scaling.
  template <class S>
  Length(const Slice& slice, const S* x)
      : root(fold<double>(
            slice, SumOf<S>{}, [](auto v) { return v * v; }, x)),
        scale(per_group<double>(slice, [&](int j) { return rescue<S>(root[j]); })) {
    if constexpr (std::is_same_v<S, double>) {
      if (any_group(slice, [&](int j) { return scale[j] != 1; })) {
        const auto scaled_square = [](auto v, auto by) { return (v * by) * (v * by); };
        const auto squares = fold<double>(slice, SumOf<S>{}, scaled_square, x, scale);
        std::copy_n(squares.begin(), slice.width, root.begin());
      }
    }
#pragma omp simd
    for (int j = 0; j < slice.width; ++j) root[j] = std::sqrt(root[j]);
  }

  template <class S>
  static double rescue(double squares) {
    if (!std::is_same_v<S, double>) return 1;
    if (std::isinf(squares)) return 0x1p-600;
    return squares < 0x1p-900 ? 0x1p600 : 1;
  }

  PerGroup<double> root, scale;
};

MXOPS_KERNEL(l1_forward, Floats, const Grouping& grouping) {
  const S* x = call.input<S>(0);
  const Output<S> output(call, 1);
  for_each_slice(grouping, call.threads, [=](const Slice& slice) {
    put_groups(slice, output, fold<double>(slice, SumOf<S>{}, [](auto v) { return abs(v); }, x));
  });
}

MXOPS_KERNEL(l1_backward, Floats, const Grouping& grouping) {
  using C = Compute<S>;
  const S* g = call.input<S>(0);
  const S* x = call.input<S>(1);
  const Output<S> output(call, grouping.innermost());
  for_each_slice(grouping, call.threads, [=](const Slice& slice) {
    const auto signed_gradient = [](auto v, auto incoming) {
      return incoming * (abs(v) > 0 ? with_sign_of(splat(C{1}), v) : v);
    };
    spread<C>(slice, output, signed_gradient, x, load_groups<C>(slice, g));
  });
}

MXOPS_KERNEL(l2_forward, Floats, const Grouping& grouping) {
  const S* x = call.input<S>(0);
  const Output<S> output(call, 1);
  for_each_slice(grouping, call.threads, [=](const Slice& slice) {
    const Length norm(slice, x);
    put_groups(slice, output,
               per_group<double>(slice, [&](int j) { return norm.root[j] / norm.scale[j]; }));
  });
}

// The norm is computed again, because the stored one is rounded and may have overflowed.
MXOPS_KERNEL(l2_backward, Floats, const Grouping& grouping) {
  const S* g = call.input<S>(0);
  const S* x = call.input<S>(1);
  const Output<S> output(call, grouping.innermost());
  for_each_slice(grouping, call.threads, [=](const Slice& slice) {
    const Length norm(slice, x);
    const auto inverse =
        per_group<double>(slice, [&](int j) { return norm.root[j] == 0 ? 0 : 1 / norm.root[j]; });
    const auto gradient = [](auto v, auto scale, auto per_root, auto incoming) {
      return v * scale * per_root * incoming;
    };
    spread<double>(slice, output, gradient, x, norm.scale, inverse, load_groups<double>(slice, g));
  });
}

}  // namespace
}  // namespace mxops
