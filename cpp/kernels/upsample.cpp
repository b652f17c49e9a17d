// The gradient of upsampling. Its forward is a rearrangement.
#include "kernels/interleaved.h"
#include "kernels/reduce.h"
#include "kernels/registry.h"

namespace mxops {
namespace {

// A sum whose innermost reduced axis is too short to fill a vector. Its few terms are added at the
// type's own precision. `window` is that axis's length. In the grouping it counts as kept.
MXOPS_KERNEL(sum_windows, Numbers, const Grouping& grouping, int64_t window) {
  using C = Compute<S>;
  const S* x = call.input<S>(0);
  const Output<S> output(call, grouping.inner / window);
  with_constant<2, 3, 4>(window, [&](auto length) {
    constexpr int kWindow = decltype(length)::value;
    for_each_columns(grouping, call.threads, [=](const Columns& slice) {
      const auto columns = fold<C>(slice, Sum{}, kItself, x);
      for_each_vector<C>(0, slice.width / kWindow, [&](int64_t j, int count) {
        const auto parts = load_interleaved<kWindow, C>(&columns[j * kWindow], count);
        Vec<C> total = parts[0];
        for (int k = 1; k < kWindow; ++k) total = add(total, parts[k]);
        output.put(slice.group / kWindow + j, total, count);
      });
    });
  });
}

}  // namespace
}  // namespace mxops
