// The loop of all elementwise kernels.
#pragma once

#include "kernels/output.h"
#include "kernels/parallel.h"

namespace mxops {

// Whole cache lines of any type, so that no two threads write the same one.
constexpr int64_t kElementGrain = 64;

// output = f(inputs...), on vectors of Compute<S>.
template <class S, class F, class... Input>
void map_elements(const Call& call, int64_t size, F f, const Input*... inputs) {
  using C = Compute<S>;
  const Output<S> output(call, kElementGrain);
  parallel_for(size, kElementGrain, threads_for(size, call.threads), [=](auto begin, auto end) {
    const auto value = [&]([[maybe_unused]] int64_t i, [[maybe_unused]] int count, int nth) {
      // A select in f becomes a masked load, which the processor doesn't look ahead for.
      if (nth == 0) (prefetch_ahead(inputs + i), ...);
      return f(load<C>(inputs + i, count)...);
    };
    output.template fill<C>(begin, end - begin, value);
  });
}

// output = f(x)
template <class S, class F>
void map_unary(const Call& call, int64_t size, F f) {
  map_elements<S>(call, size, f, call.input<S>(0));
}

// output = f(gradient, saved)
template <class S, class F>
void map_binary(const Call& call, int64_t size, F f) {
  map_elements<S>(call, size, f, call.input<S>(0), call.input<S>(1));
}

}  // namespace mxops
