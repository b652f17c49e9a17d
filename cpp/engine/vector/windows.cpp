// What is done to a window of pixels without weights: pooling, and Winograd's transforms.
#include "engine/vector/lanes.h"

namespace mxops::engine {
namespace {

// By rows, which keeps the error of a long sum small.
template <Storage Stored, int Vectors, class Join>
[[gnu::flatten]] void fold_vectors(const Patch& patch, int64_t channel, Reals start, const Join& join,
                                   float divisor, float* results) {
  std::array<Reals, Vectors> all;
  all.fill(start);
  for (int64_t row = 0; row < patch.extent[0]; ++row) {
    std::array<Reals, Vectors> part;
    part.fill(start);
    const uint8_t* pixel = patch.corner + row * patch.place->row;
    for (int64_t column = 0; column < patch.extent[1]; ++column, pixel += patch.place->pixel) {
      repeat<Vectors>([&](int64_t v) {
        const int64_t first = channel + v * kWidth;
        part[v] = join(part[v], read_levels(Stored, pixel + bytes_of(Stored, first), patch.zero + first));
      });
    }
    repeat<Vectors>([&](int64_t v) { all[v] = join(all[v], part[v]); });
  }
  if (divisor != 1) repeat<Vectors>([&](int64_t v) { all[v] /= divisor; });
  repeat<Vectors>([&](int64_t v) { write(results + channel + v * kWidth, all[v]); });
}

template <Storage Stored, class Join>
void fold(const Patch& patch, int64_t channels, Reals start, const Join& join, float divisor,
          float* results) {
  int64_t channel = 0;
  for (; channel + kPanelVectors * kWidth <= channels; channel += kPanelVectors * kWidth) {
    fold_vectors<Stored, kPanelVectors>(patch, channel, start, join, divisor, results);
  }
  for (; channel < channels; channel += kWidth) {
    fold_vectors<Stored, 1>(patch, channel, start, join, divisor, results);
  }
}

template <class... Argument>
void fold_any(const Patch& patch, const Argument&... arguments) {
  if (patch.place->storage == Storage::kFloats) {
    fold<Storage::kFloats>(patch, arguments...);
  } else {
    fold<Storage::kBytes>(patch, arguments...);
  }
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
      const auto at = [&](int64_t x) { return read<Words>(positions + x * pitch + tile + v * kVectorBytes); };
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
  const auto join = [](Reals most, Reals x) { return larger(x, most); };
  fold_any(patch, channels, splat(-std::numeric_limits<float>::infinity()), join, 1.0F, results);
}

void sum_over(const Patch& patch, int64_t channels, float divisor, float* results) {
  fold_any(patch, channels, splat(-0.0F), [](Reals sum, Reals x) { return sum + x; }, divisor, results);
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
      const auto at = [&](int64_t x) { return read<Octets>(corner + y * row + x * pixel + channel); };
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
  constexpr std::array kRows{join_row<0>, join_row<1>, join_row<2>, join_row<3>};
  kRows[row](positions, pitch, count, vectors, upper, lower);
}

}  // namespace mxops::engine
