// Sharing work between OpenMP threads.
#pragma once

#include <omp.h>

#include <algorithm>

#include "kernels/callback.h"
#include "simd/memory.h"

namespace mxops {

// Below this, waking the other threads costs more than they save.
constexpr int64_t kParallelElements = 1 << 15;

// All threads or one: libgomp ends the threads that a smaller team leaves out.
inline int threads_for(int64_t elements, int available) {
  return elements < kParallelElements ? 1 : available;
}

constexpr int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Calls body(begin, end) on contiguous shares of [0, count), cut at multiples of `grain`.
[[gnu::noinline]] inline void parallel_for(int64_t count, int64_t grain, int threads,
                                           Callback<int64_t, int64_t> body) {
  if (threads == 1 || count <= grain) {
    body(0, count);
    finish_streaming();
    return;
  }
#pragma omp parallel num_threads(threads) default(none) shared(count, grain, body)
  {
    const int64_t grains = divide_up(count, grain);
    const auto cut = [&](int thread) {
      return std::min(count, grains * thread / omp_get_num_threads() * grain);
    };
    const int64_t begin = cut(omp_get_thread_num());
    const int64_t end = cut(omp_get_thread_num() + 1);
    if (begin < end) body(begin, end);
    finish_streaming();
  }
}

}  // namespace mxops
