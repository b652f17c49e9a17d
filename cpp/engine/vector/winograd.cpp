// Winograd's transforms of inputs and of sums, after Lavin and Gray (arXiv 1509.09308).
#include "engine/vector/lanes.h"

namespace mxops::engine {
namespace {

using Octets = Vec<uint8_t>;

std::array<Octets, 4> spread_line(Octets a, Octets b, Octets c, Octets d) {
  return {a - c, b + c, c - b, d - b};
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

// Neighbours share two columns.
[[gnu::flatten]] void spread_small_tiles(const uint8_t* corner, const Place& place, int lift,
                                         const Tiles& tiles) {
  const Octets lifts = splat(static_cast<uint8_t>(lift));
  const int64_t row = place.row;
  const int64_t pixel = place.pixel;
  const Tiles all = tiles;
  for (int64_t channel = 0; channel < pixel; channel += kVectorBytes) {
    const uint8_t* from = corner + channel;
    const auto next_column = [&] {
      const auto at = [&](int64_t y) { return read<Octets>(from + y * row); };
      const auto column = spread_line(at(0), at(1), at(2), at(3));
      from += pixel;
      return column;
    };
    auto first = next_column();
    auto second = next_column();
    for (int64_t tile = 0; tile < all.count; ++tile) {
      const auto third = next_column();
      const auto fourth = next_column();
      uint8_t* to = all.first + tile * all.tile_pitch + channel;
      repeat<4>([&](int64_t y) {
        const auto line = spread_line(first[y], second[y], third[y], fourth[y]);
        repeat<4>([&](int64_t x) {
          write(to, 4 * y + x == sum_position(2) ? line[x] : line[x] + lifts);
          to += all.position_pitch;
        });
      });
      first = third;
      second = fourth;
    }
  }
}

[[gnu::flatten]] void spread_large_tiles(const uint8_t* corner, const Place& place,
                                         const Tiles& tiles) {
  const int64_t row = place.row;
  const int64_t pixel = place.pixel;
  const Tiles all = tiles;
  for (int64_t channel = 0; channel < pixel; channel += kVectorBytes / 2) {
    const uint8_t* from = corner + channel;
    std::array<std::array<Halves, 6>, 6> columns;
    const auto read_column = [&](int64_t x) {
      std::array<Halves, 6> column;
      repeat<6>([&](int64_t y) { column[y] = read_widened(from + y * row); });
      columns[x] = spread_line(column);
      from += pixel;
    };
    read_column(4);
    read_column(5);
    for (int64_t tile = 0; tile < all.count; ++tile) {
      repeat<6>([&](int64_t y) {
        columns[0][y] = columns[4][y];
        columns[1][y] = columns[5][y];
      });
      repeat<4>([&](int64_t x) { read_column(2 + x); });
      uint8_t* to = all.first + tile * all.tile_pitch + 2 * channel;
      repeat<6>([&](int64_t y) {
        std::array<Halves, 6> line;
        repeat<6>([&](int64_t x) { line[x] = columns[x][y]; });
        line = spread_line(line);
        repeat<6>([&](int64_t x) {
          write(to, line[x]);
          to += all.position_pitch;
        });
      });
    }
  }
}

[[gnu::flatten]] void join_large_tiles(const uint8_t* positions, int64_t pitch, int64_t count,
                                       int vectors, uint8_t* rows) {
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
          write(rows + y * kTileRowBytes + 4 * tile + x * kSumsBytes + v,
                bit_cast<Ints>(sums[y] * kNinth) >> (kDoublings[y] + kDoublings[x]));
        });
      });
    }
  }
}

}  // namespace mxops::engine
