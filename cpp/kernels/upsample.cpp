// The gradient of upsampling. Its forward is a rearrangement.
#include "kernels/interleaved.h"
#include "kernels/reduce.h"
#include "kernels/registry.h"

namespace mxops {
namespace {

constexpr int kMaxTerms = 64;  // MAX_WINDOW_TERMS in mxops/ops/upsample.py.

// A sum whose innermost reduced axis is too short to fill a vector. Its few terms are added at the
// type's own precision. `window` is that axis's length. In the grouping it counts as kept.
MXOPS_KERNEL(sum_windows, Numbers, const Grouping& grouping, int64_t window) {
  using C = Compute<S>;
  const S* x = call.input<S>(0);
  const Output<S> output(call, grouping.inner / window);
  const int64_t terms = grouping.reduced.count();
  std::array<int64_t, kMaxTerms> rows{};
  for (int64_t i = 0; i < terms; ++i) rows[i] = grouping.reduced.offset(i);
  with_constant<1, 2, 3, 4>(window, [&](auto length) {
    constexpr int kWindow = decltype(length)::value;
    for_each_columns(grouping, call.threads, [=, &rows](const Columns& slice) {
      for_each_vector<C>(0, slice.width / kWindow, [&](int64_t j, int count) {
        Vec<C> total{};
        for (int64_t i = 0; i < terms; ++i) {
          auto parts = load_interleaved<kWindow, C>(x + slice.start + rows[i] + j * kWindow, count);
#pragma GCC unroll 4
          for (int k = 1; k < kWindow; ++k) parts[0] = add(parts[0], parts[k]);
          total = i == 0 ? parts[0] : add(total, parts[0]);
        }
        output.put(slice.group / kWindow + j, total, count);
      });
    });
  });
}

}  // namespace
}  // namespace mxops
