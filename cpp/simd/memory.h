// Loads and stores of whole or partial vectors, at any alignment, converting on the way.
// S is the type in memory and C the type that is computed in.
#pragma once

#include "simd/half.h"
#include "simd/vector.h"

namespace mxops {

template <class S>
constexpr bool kIsHalf = std::is_same_v<S, Half>;

// The narrowest type of 32 bits or more that holds every S.
template <class S>
using Compute =
    std::conditional_t<kIsHalf<S>, float, std::conditional_t<sizeof(S) == 1, int32_t, S>>;

// The type in which many S are summed.
template <class S>
using Wide = std::conditional_t<std::is_integral_v<S>, int64_t, double>;

// A vector of C as it lies in memory.
template <class S, class C>
using Stored = Vec<std::conditional_t<kIsHalf<S>, uint16_t, S>, kLanes<C>>;

template <class To, class From>
To convert(From from) {
  // GCC goes half by half, or lane by lane, where one instruction will do.
  [[maybe_unused]] constexpr bool kToDouble =
      std::is_same_v<Lane<From>, float> && std::is_same_v<Lane<To>, double>;
  [[maybe_unused]] constexpr bool kFromBytes = sizeof(Lane<From>) == 1 && sizeof(Lane<To>) == 4;
  [[maybe_unused]] constexpr bool kToBytes = sizeof(Lane<From>) == 4 && sizeof(Lane<To>) == 1;
  [[maybe_unused]] constexpr bool kIsSigned = std::is_signed_v<Lane<From>>;
#ifdef __AVX512F__
  if constexpr (kToDouble) {
    return _mm512_maskz_cvtps_pd(0xff, from);
  } else if constexpr (kFromBytes) {
    const auto bytes = bit_cast<__m128i>(from);
    return bit_cast<To>(kIsSigned ? _mm512_maskz_cvtepi8_epi32(0xffff, bytes)
                                  : _mm512_maskz_cvtepu8_epi32(0xffff, bytes));
  } else if constexpr (kToBytes) {
    return bit_cast<To>(_mm512_maskz_cvtepi32_epi8(0xffff, bit_cast<__m512i>(from)));
  }
#elif defined(__AVX2__)
  if constexpr (kToDouble) {
    return _mm256_cvtps_pd(from);
  } else if constexpr (kFromBytes) {
    const __m128i bytes = _mm_cvtsi64_si128(bit_cast<int64_t>(from));
    return bit_cast<To>(kIsSigned ? _mm256_cvtepi8_epi32(bytes) : _mm256_cvtepu8_epi32(bytes));
  } else if constexpr (std::is_same_v<From, Vec<uint16_t, 8>> && sizeof(Lane<To>) == 4) {
    return bit_cast<To>(_mm256_cvtepu16_epi32(bit_cast<__m128i>(from)));
  }
#elif defined(__SSE2__)
  if constexpr (kToDouble) {
    return _mm_cvtps_pd(_mm_castsi128_ps(_mm_cvtsi64_si128(bit_cast<int64_t>(from))));
  }
#endif
  return __builtin_convertvector(from, To);
}

template <class C, class S>
Vec<C> decode(Stored<S, C> stored) {
  if constexpr (kIsHalf<S>) {
    return convert<Vec<C>>(half_to_float<kLanes<C>>(stored));
  } else {
    return convert<Vec<C>>(stored);
  }
}

template <class S, class V>
Stored<S, Lane<V>> encode(V v) {
  if constexpr (kIsHalf<S>) {
    return float_to_half<kLanesOf<V>>(convert<Vec<float, kLanesOf<V>>>(v));
  } else {
    return convert<Stored<S, Lane<V>>>(v);
  }
}

#ifdef __AVX512F__

template <class V>
constexpr bool kCanMask = sizeof(V) >= 16;

template <class V>
V load_masked(const void* from, int bytes) {
  const uint64_t mask = _bzhi_u64(~0ULL, bytes);
  if constexpr (sizeof(V) == 64) {
    return bit_cast<V>(_mm512_maskz_loadu_epi8(mask, from));
  } else if constexpr (sizeof(V) == 32) {
    return bit_cast<V>(_mm256_maskz_loadu_epi8(mask, from));
  } else {
    return bit_cast<V>(_mm_maskz_loadu_epi8(mask, from));
  }
}

template <class V>
void store_masked(void* to, V v, int bytes) {
  const uint64_t mask = _bzhi_u64(~0ULL, bytes);
  if constexpr (sizeof(V) == 64) {
    _mm512_mask_storeu_epi8(to, mask, bit_cast<__m512i>(v));
  } else if constexpr (sizeof(V) == 32) {
    _mm256_mask_storeu_epi8(to, mask, bit_cast<__m256i>(v));
  } else {
    _mm_mask_storeu_epi8(to, mask, bit_cast<__m128i>(v));
  }
}

#elif defined(__AVX2__)

template <class V>
constexpr bool kCanMask = sizeof(V) >= 16 && sizeof(Lane<V>) >= 4;

template <class V>
auto word_mask(int bytes) {
  return lane_numbers<Vec<int32_t, sizeof(V) / 4>>() < bytes / 4;
}

template <class V>
V load_masked(const void* from, int bytes) {
  const auto* words = static_cast<const int*>(from);
  if constexpr (sizeof(V) == 32) {
    return bit_cast<V>(_mm256_maskload_epi32(words, bit_cast<__m256i>(word_mask<V>(bytes))));
  } else {
    return bit_cast<V>(_mm_maskload_epi32(words, bit_cast<__m128i>(word_mask<V>(bytes))));
  }
}

template <class V>
void store_masked(void* to, V v, int bytes) {
  auto* words = static_cast<int*>(to);
  if constexpr (sizeof(V) == 32) {
    _mm256_maskstore_epi32(words, bit_cast<__m256i>(word_mask<V>(bytes)), bit_cast<__m256i>(v));
  } else {
    _mm_maskstore_epi32(words, bit_cast<__m128i>(word_mask<V>(bytes)), bit_cast<__m128i>(v));
  }
}

#else

template <class V>
constexpr bool kCanMask = false;

template <class V>
V load_masked(const void* from, int bytes);

template <class V>
void store_masked(void* to, V v, int bytes);

#endif

// Reads `count` elements and nothing beyond them. The other lanes are zero.
template <class C, class S>
Vec<C> load(const S* from, int count = kLanes<C>) {
  using V = Stored<S, C>;
  V stored{};
  if (count == kLanes<C>) {
    std::memcpy(&stored, from, sizeof stored);
  } else if constexpr (kCanMask<V>) {
    stored = load_masked<V>(from, count * sizeof(S));
  } else {
    std::memcpy(&stored, from, count * sizeof(S));
  }
  return decode<C, S>(stored);
}

template <class C, class S, int... I>
Vec<C> pick(const S* from, const int32_t* offsets, std::integer_sequence<int, I...> /*lanes*/) {
  using V = Stored<S, C>;
  return decode<C, S>(V{static_cast<Lane<V>>(from[offsets[I]])...});
}

// Lane i is from[offsets[i]]. Single loads are faster than a gather instruction on many processors.
template <class C, class S>
Vec<C> pick(const S* from, const int32_t* offsets) {
  return pick<C>(from, offsets, std::make_integer_sequence<int, kLanes<C>>{});
}

// The element in every lane.
template <class C, class S>
Vec<C> load_splat(const S* from) {
  if constexpr (std::is_same_v<S, C>) {
    return splat(*from);
  } else {
    return splat(load<C>(from, 1)[0]);
  }
}

// Writes the first `count` lanes and nothing beyond them.
template <class S, class V>
void store(S* to, V v, int count = kLanesOf<V>) {
  const auto stored = encode<S>(v);
  if (count == kLanesOf<V>) {
    std::memcpy(to, &stored, sizeof stored);
  } else if constexpr (kCanMask<Stored<S, Lane<V>>>) {
    store_masked(to, stored, count * sizeof(S));
  } else {
    std::memcpy(to, &stored, count * sizeof(S));
  }
}

constexpr int64_t kLineBytes = 64;
constexpr int64_t kPageBytes = 4096;

// Asks for what lies a page or more ahead, where the processor's own prefetcher won't go.
inline void prefetch_ahead(const void* position, int64_t bytes = kPageBytes) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): the address may lie beyond the array
  __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(position) + bytes));
}

constexpr int kStreamAlignment = 16;

// Like store(), but past the cache. `to` is aligned to kStreamAlignment. Returns false, and writes
// nothing, if the length isn't.
template <class S, class V>
bool stream([[maybe_unused]] S* to, [[maybe_unused]] V v, [[maybe_unused]] int count) {
#ifdef __SSE2__
  constexpr size_t kBytes = kLanesOf<V> * sizeof(S);
  if constexpr (kBytes >= kStreamAlignment) {
    const size_t bytes = count * sizeof(S);
    if (bytes % kStreamAlignment != 0) return false;
    const auto words = bit_cast<Vec<long long, kBytes / 8>>(encode<S>(v));
#ifdef __AVX512F__
    if constexpr (kBytes == 64) {
      if (bytes == kBytes && reinterpret_cast<uintptr_t>(to) % kBytes == 0) {
        _mm512_stream_si512(reinterpret_cast<__m512i*>(to), words);
        return true;
      }
    }
#endif
#pragma GCC unroll 4
    for (size_t i = 0; i < kBytes / kStreamAlignment; ++i) {
      if (i * kStreamAlignment < bytes) {
        const __m128i piece{words[2 * i], words[2 * i + 1]};
        _mm_stream_si128(reinterpret_cast<__m128i*>(to) + i, piece);
      }
    }
    return true;
  }
#endif
  return false;
}

// Makes this thread's streamed stores visible to the others.
inline void finish_streaming() {
#ifdef __SSE2__
  _mm_sfence();
#endif
}

// Calls body(index, count) for each vector of C in [begin, end). Only the last can be partial.
template <class C, class Body>
void for_each_vector(int64_t begin, int64_t end, Body body) {
  for (; begin + kLanes<C> <= end; begin += kLanes<C>) body(begin, kLanes<C>);
  if (begin < end) body(begin, static_cast<int>(end - begin) & (kLanes<C> - 1));
}

}  // namespace mxops
