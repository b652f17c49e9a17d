// What is done to a window of pixels without weights.
#include "engine/vector/lanes.h"

namespace mxops::engine {
namespace {

struct Largest {
  static constexpr float kStart = -std::numeric_limits<float>::infinity();
  static constexpr bool kIsSum = false;
  static Reals join(Reals most, Reals x) { return larger(x, most); }
};

struct Sum {
  static constexpr float kStart = -0.0F;
  static constexpr bool kIsSum = true;
  static Reals join(Reals sum, Reals x) { return sum + x; }
};

// A sum goes by rows, which keeps the error of a long one small.
template <class Rule, Storage Stored, int Vectors>
void fold_vectors(const Patch& patch, const uint8_t* corner, int64_t channel, float divisor,
                  float* results) {
  std::array<Reals, Vectors> all;
  std::array<Reals, Vectors> part;
  repeat<Vectors>([&](int64_t v) { all[v] = part[v] = splat(Rule::kStart); });
  const int64_t pitch = patch.place->pixel;
  corner += bytes_of(Stored, channel);
  for (int64_t row = 0; row < patch.extent[0]; ++row, corner += patch.place->row) {
    for (const uint8_t* pixel = corner; pixel < corner + patch.extent[1] * pitch; pixel += pitch) {
      repeat<Vectors>([&](int64_t v) {
        const int32_t* zero = patch.zero + channel + v * kWidth;
        part[v] =
            Rule::join(part[v], read_levels(Stored, pixel + bytes_of(Stored, v * kWidth), zero));
      });
    }
    if (Rule::kIsSum)
      repeat<Vectors>([&](int64_t v) { all[v] += std::exchange(part[v], splat(Rule::kStart)); });
  }
  if (Rule::kIsSum && divisor != 1) repeat<Vectors>([&](int64_t v) { all[v] /= divisor; });
  repeat<Vectors>(
      [&](int64_t v) { write(results + channel + v * kWidth, Rule::kIsSum ? all[v] : part[v]); });
}

template <class Rule, Storage Stored>
[[gnu::flatten]] void fold(const Patch& patch, int64_t channels, float divisor, float* results) {
  for (int64_t i = 0; i < patch.count; ++i, results += channels) {
    const uint8_t* corner = patch.corner + i * patch.stride * patch.place->pixel;
    int64_t channel = 0;
    for (; channel + kPanelVectors * kWidth <= channels; channel += kPanelVectors * kWidth) {
      fold_vectors<Rule, Stored, kPanelVectors>(patch, corner, channel, divisor, results);
    }
    for (; channel < channels; channel += kWidth) {
      fold_vectors<Rule, Stored, 1>(patch, corner, channel, divisor, results);
    }
  }
}

template <class Rule>
void fold_any(const Patch& patch, int64_t channels, float divisor, float* results) {
  const bool are_floats = patch.place->storage == Storage::kFloats;
  (are_floats ? fold<Rule, Storage::kFloats> : fold<Rule, Storage::kBytes>)(patch, channels,
                                                                            divisor, results);
}

}  // namespace

void largest_in(const Patch& patch, int64_t channels, float* results) {
  fold_any<Largest>(patch, channels, 1, results);
}

void sum_over(const Patch& patch, int64_t channels, float divisor, float* results) {
  fold_any<Sum>(patch, channels, divisor, results);
}

bool has_nan(const float* values, int64_t count) {
  int found = 0;
#pragma omp simd reduction(| : found)
  for (int64_t i = 0; i < count; ++i) found |= __builtin_isnan(values[i]);
  return found != 0;
}

}  // namespace mxops::engine
