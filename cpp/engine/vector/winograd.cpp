// Winograd's transforms of inputs and of sums, after Lavin and Gray (arXiv 1509.09308).
#include "engine/vector/lanes.h"

namespace mxops::engine {
namespace {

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

using Halves = Vec<uint16_t>;

Halves read_widened(const uint8_t* from) {
#ifdef __AVX512F__
  return bit_cast<Halves>(_mm512_maskz_cvtepu8_epi16(~0U, read<__m256i>(from)));
#elif defined(__AVX2__)
  return bit_cast<Halves>(_mm256_cvtepu8_epi16(read<__m128i>(from)));
#else
  return __builtin_convertvector(read<Vec<uint8_t, kVectorBytes / 2>>(from), Halves);
#endif
}

// Each result is at most 10 times the largest input.
std::array<Halves, 6> spread_line(const std::array<Halves, 6>& x) {
  const Halves near_even = x[4] - (x[2] << 2);
  const Halves near_odd = x[3] - (x[1] << 2);
  const Halves far_even = x[4] - x[2];
  const Halves far_odd = (x[3] - x[1]) << 1;
  return {((x[0] - x[2]) << 2) + far_even,
          near_even + near_odd,
          near_even - near_odd,
          far_even + far_odd,
          far_even - far_odd,
          x[5] - x[3] - (far_odd << 1)};
}

// The results are 3 times too large, and 2 to the power of their `kDoublings`.
std::array<Words, 4> join_line(const std::array<Words, 6>& x) {
  const Words near_even = x[1] + x[2];
  const Words near_odd = x[1] - x[2];
  const Words far_even = x[3] + x[4];
  const Words far_odd = x[3] - x[4];
  const Words odd = near_odd + far_odd;
  return {x[0] + (near_even << 2) + far_even, odd + near_odd, near_even + far_even,
          odd + far_odd + x[5]};
}

constexpr std::array kDoublings{3, 2, 1, 1};
constexpr uint32_t kNinth = 0x38e38e39;  // Times 9, it wraps around to 1.

}  // namespace

[[gnu::flatten]] void spread_small_tile(const uint8_t* corner, const Place& place, int64_t channels,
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
              position == sum_position(2) ? column[y] : column[y] + lifts);
      });
    });
  }
}

void join_small_tiles(int row, const uint8_t* positions, int64_t pitch, int64_t count, int vectors,
                      uint8_t* upper, uint8_t* lower) {
  if (row == 0) join_row<0>(positions, pitch, count, vectors, upper, lower);
  if (row == 1) join_row<1>(positions, pitch, count, vectors, upper, lower);
  if (row == 2) join_row<2>(positions, pitch, count, vectors, upper, lower);
  if (row == 3) join_row<3>(positions, pitch, count, vectors, upper, lower);
}

[[gnu::flatten]] void spread_large_tile(const uint8_t* corner, const Place& place,
                                        uint8_t* positions, int64_t pitch) {
  const int64_t row = place.row;
  const int64_t pixel = place.pixel;
  for (int64_t channel = 0; channel < pixel; channel += kVectorBytes / 2) {
    std::array<std::array<Halves, 6>, 6> columns;
    const uint8_t* from = corner + channel;
    for (int64_t y = 0; y < 6; ++y, from += row) {
      std::array<Halves, 6> line;
      repeat<6>([&](int64_t x) { line[x] = read_widened(from + x * pixel); });
      line = spread_line(line);
      repeat<6>([&](int64_t x) { columns[x][y] = line[x]; });
    }
    uint8_t* to = positions + 2 * channel;
    for (int64_t x = 0; x < 6; ++x, to += pitch) {
      const auto line = spread_line(columns[x]);
      repeat<6>([&](int64_t y) { write(to + 6 * y * pitch, line[y]); });
    }
  }
}

[[gnu::flatten]] void join_large_tiles(const uint8_t* positions, int64_t pitch, int64_t count,
                                       int vectors, uint8_t* rows, int64_t row_pitch) {
  for (int64_t tile = 0; tile < count * kSumsBytes; tile += kSumsBytes) {
    for (int64_t v = 0; v < int64_t{vectors} * kVectorBytes; v += kVectorBytes) {
      std::array<std::array<Words, 6>, 4> columns;
      const uint8_t* from = positions + tile + v;
      repeat<6>([&](int64_t y) {
        std::array<Words, 6> line;
        repeat<6>([&](int64_t x) { line[x] = read<Words>(from + x * pitch); });
        const auto joined = join_line(line);
        repeat<4>([&](int64_t x) { columns[x][y] = joined[x]; });
        from += 6 * pitch;
      });
      repeat<4>([&](int64_t x) {
        const auto sums = join_line(columns[x]);
        repeat<4>([&](int64_t y) {
          write(rows + y * row_pitch + 4 * tile + x * kSumsBytes + v,
                bit_cast<Ints>(sums[y] * kNinth) >> (kDoublings[y] + kDoublings[x]));
        });
      });
    }
  }
}

}  // namespace mxops::engine
