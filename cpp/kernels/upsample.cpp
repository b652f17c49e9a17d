// The gradient of upsampling. Its forward is a rearrangement.
#include "kernels/elementwise.h"
#include "kernels/interleaved.h"
#include "kernels/registry.h"
#include "kernels/slices.h"

namespace mxops {
namespace {

constexpr int kMaxTerms = 64;  // MAX_WINDOW_TERMS in mxops/ops/upsample.py.

// A sum whose innermost reduced axis is too short to fill a vector. Its few terms are added at the
// type's own precision. `window` is that axis's length. In the grouping it counts as kept.
MXOPS_KERNEL(sum_windows, Floats, const Grouping& grouping, int64_t window) {
  using C = Compute<S>;
  const S* x = call.input<S>(0);
  const int64_t width = grouping.breadth / window;
  const Output<S> output(call, width);
  const int64_t terms = grouping.reduced.count();
  std::array<int64_t, kMaxTerms> offsets{};
  for (int64_t i = 0; i < terms; ++i) offsets[i] = grouping.reduced.offset(i);
  const int threads = threads_for(grouping.size, call.threads);
  with_constant<1, 2, 3, 4>(window, [&](auto length) {
    constexpr int kWindow = decltype(length)::value;
    const auto share = [=, &grouping, &offsets](int64_t begin, int64_t end) {
      for (int64_t row = begin / width; begin < end; ++row) {
        const int64_t stop = std::min(end, (row + 1) * width);
        const int64_t shift = grouping.kept.offset(row) - row * width * kWindow;
        for_each_vector<C>(begin, stop, [&](int64_t j, int count) {
          Vec<C> total{};
          for (int64_t i = 0; i < terms; ++i) {
            const auto sum =
                sum_interleaved<kWindow, C>(x + (shift + offsets[i] + j * kWindow), count);
            total = i == 0 ? sum : total + sum;
          }
          output.put(j, total, count);
        });
        begin = stop;
      }
    };
    parallel_for(grouping.kept.count() * width, kElementGrain, threads, share);
  });
}

}  // namespace
}  // namespace mxops
