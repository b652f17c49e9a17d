// The limit that the kernels are measured against: a threaded copy, with nothing else to do.
#include <emmintrin.h>

#include <cstdint>
#include <cstring>
#include <thread>
#include <vector>

namespace {

void stream(char* to, const char* from, int64_t bytes) {
  for (int64_t i = 0; i < bytes; i += 64) {
    const auto* source = reinterpret_cast<const __m128i*>(from + i);
    auto* target = reinterpret_cast<__m128i*>(to + i);
#pragma GCC unroll 4
    for (int k = 0; k < 4; ++k) _mm_stream_si128(target + k, _mm_load_si128(source + k));
  }
  _mm_sfence();
}

}  // namespace

// Copies `times` times, with memcpy or with stores that bypass the cache. Both buffers are aligned
// to 64 bytes.
extern "C" void threaded_copy(char* to, const char* from, int64_t bytes, int threads, int times,
                              bool streaming) {
  const int64_t share = bytes / threads / 64 * 64;
  const auto work = [=](int thread) {
    for (int i = 0; i < times; ++i) {
      if (streaming) {
        stream(to + thread * share, from + thread * share, share);
      } else {
        std::memcpy(to + thread * share, from + thread * share, share);
      }
      asm volatile("" ::: "memory");  // Keeps the repeats.
    }
  };
  std::vector<std::thread> helpers;
  for (int thread = 1; thread < threads; ++thread) helpers.emplace_back(work, thread);
  work(0);
  for (std::thread& helper : helpers) helper.join();
}
