// The cross product, which is also its own gradient. The arrays have shape (outer, 3, inner).
#include "kernels/elementwise.h"
#include "kernels/interleaved.h"
#include "kernels/registry.h"

namespace mxops {
namespace {

template <class V>
std::array<V, 3> product(const std::array<V, 3>& a, const std::array<V, 3>& b) {
  return {a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]};
}

MXOPS_KERNEL(cross, Floats, int64_t outer, int64_t inner) {
  using C = Compute<S>;
  const int64_t vectors = outer * inner;
  const S* a = call.input<S>(0);
  const S* b = call.input<S>(1);
  const Output<S> output(call, inner == 1 ? kElementGrain : inner);

  const auto interleaved = [=](int64_t begin, int64_t end) {
    for_each_vector<C>(begin, end, [&](int64_t i, int count) {
      const auto read = [&](const S* x) { return load_interleaved<3, C>(x + 3 * i, count); };
      put_interleaved(output, 3 * i, product(read(a), read(b)), count);
    });
  };
  const auto planar = [=](int64_t begin, int64_t end) {
    for (int64_t row = begin / inner; begin < end; ++row) {
      const int64_t stop = std::min(end, (row + 1) * inner);
      for_each_vector<C>(begin + 2 * row * inner, stop + 2 * row * inner, [&](auto i, int n) {
        const auto read = [&](const S* x) {
          return std::array{load<C>(x + i, n), load<C>(x + i + inner, n),
                            load<C>(x + i + 2 * inner, n)};
        };
        const auto result = product(read(a), read(b));
        for (int k = 0; k < 3; ++k) output.put(i + k * inner, result[k], n);
      });
      begin = stop;
    }
  };

  const int threads = threads_for(3 * vectors, call.threads);
  if (inner == 1) {
    parallel_for(vectors, kElementGrain, threads, interleaved);
  } else {
    parallel_for(vectors, kElementGrain, threads, planar);
  }
}

}  // namespace
}  // namespace mxops
