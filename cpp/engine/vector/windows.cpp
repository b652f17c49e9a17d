// What is done to a window of pixels without weights: pooling, and Winograd's transforms.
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

using Octets = Vec<uint8_t>;

std::array<Octets, 4> spread_line(Octets a, Octets b, Octets c, Octets d) {
  return {a - c, b + c, c - b, b - d};
}

template <int Row>
void add_to_rows(Words sum, uint8_t* upper, uint8_t* lower) {
  // The transformed weights are four times too large, which keeps them whole.
  const auto quarter = [](Words total) { return bit_cast<Ints>(total) >> 2; };
  if constexpr (Row == 0) {
    write(upper, sum);
  } else if constexpr (Row == 1) {
    write(lower, sum);
  } else if constexpr (Row == 2) {
    const auto second = read<Words>(lower);
    write(upper, quarter(read<Words>(upper) + second + sum));
    write(lower, second - sum);
  } else {
    write(lower, quarter(read<Words>(lower) - sum));
  }
}

template <int Row>
[[gnu::flatten]] void join_row(const uint8_t* positions, int64_t pitch, int64_t count, int vectors,
                               uint8_t* upper, uint8_t* lower) {
  for (int64_t tile = 0; tile < count * kSumsBytes; tile += kSumsBytes) {
    repeat<kPanelVectors>([&](int64_t v) {
      if (v >= vectors) return;
      const auto at = [&](int64_t x) {
        return read<Words>(positions + x * pitch + tile + v * kVectorBytes);
      };
      const Words left = at(0) + at(1) + at(2);
      const Words right = at(1) - at(2) - at(3);
      const int64_t place = 2 * tile + v * kVectorBytes;
      add_to_rows<Row>(left, upper + place, lower + place);
      add_to_rows<Row>(right, upper + place + kSumsBytes, lower + place + kSumsBytes);
    });
  }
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

[[gnu::flatten]] void spread_positions(const uint8_t* corner, const Place& place, int64_t channels,
                                       int lift, uint8_t* positions, int64_t pitch) {
  const Octets lifts = splat(static_cast<uint8_t>(lift));
  const int64_t row = place.row;
  const int64_t pixel = place.pixel;
  for (int64_t channel = 0; channel < channels; channel += kVectorBytes) {
    std::array<std::array<Octets, 4>, 4> rows;
    repeat<4>([&](int64_t y) {
      const auto at = [&](int64_t x) {
        return read<Octets>(corner + y * row + x * pixel + channel);
      };
      rows[y] = spread_line(at(0), at(1), at(2), at(3));
    });
    repeat<4>([&](int64_t x) {
      const auto column = spread_line(rows[0][x], rows[1][x], rows[2][x], rows[3][x]);
      repeat<4>([&](int64_t y) {
        const int64_t position = 4 * y + x;
        write(positions + position * pitch + channel,
              position == kSumPosition ? column[y] : column[y] + lifts);
      });
    });
  }
}

void join_positions(int row, const uint8_t* positions, int64_t pitch, int64_t count, int vectors,
                    uint8_t* upper, uint8_t* lower) {
  if (row == 0) join_row<0>(positions, pitch, count, vectors, upper, lower);
  if (row == 1) join_row<1>(positions, pitch, count, vectors, upper, lower);
  if (row == 2) join_row<2>(positions, pitch, count, vectors, upper, lower);
  if (row == 3) join_row<3>(positions, pitch, count, vectors, upper, lower);
}

}  // namespace mxops::engine
