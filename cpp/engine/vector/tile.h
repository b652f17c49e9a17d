// Some pixels by some vectors of filters, whose sums stay in registers.
#pragma once

#include "engine/vector/rules.h"

namespace mxops::engine {

// Some vectors of a panel.
struct Strip {
  const Panel* panel;
  int64_t vector;

  [[nodiscard]] int64_t pitch() const { return int64_t{panel->vectors} * kVectorBytes; }
  [[nodiscard]] const uint8_t* weights() const { return panel->weights + vector * kVectorBytes; }
  [[nodiscard]] Words start(int64_t v) const {
    return read<Words>(panel->start + (vector + v) * kWidth);
  }
};

inline void fetch(Ahead& ahead) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): it may run beyond any array
  __builtin_prefetch(reinterpret_cast<const void*>(ahead.address), 0, 1);
  ahead.address += ahead.step;
}

// Its functions take the sums as an argument, since GCC would keep a member in memory.
template <int Count, int Vectors>
struct Tile {
  using Sums = std::array<std::array<Words, Vectors>, Count>;
  using Corners = std::array<const uint8_t*, Count>;

  template <class Body>
  static void each(const Body& body) {
    repeat<Count>([&](int64_t p) { repeat<Vectors>([&](int64_t v) { body(p, v); }); });
  }

  static Corners first_of(const uint8_t* const* all) {
    Corners corners;
    repeat<Count>([&](int64_t p) { corners[p] = all[p]; });
    return corners;
  }

  static void start(Sums& sums, Strip strip) {
    each([&](int64_t p, int64_t v) { sums[p][v] = strip.start(v); });
  }

  template <class Rule>
  static void add(Sums& sums, Strip strip, Range words, const Corners& corners, Ahead& ahead) {
    const int64_t pitch = strip.pitch();
    const uint8_t* weights = strip.weights() + words.begin * pitch;
    const int32_t* offset = strip.panel->offsets + words.begin;
    const int32_t* end = strip.panel->offsets + words.end;
    do {
      std::array<Words, Vectors> row;
      repeat<Vectors>([&](int64_t v) { row[v] = read<Words>(weights + v * kVectorBytes); });
      fetch(ahead);
      each([&](int64_t p, int64_t v) {
        sums[p][v] =
            Rule::add(sums[p][v], Rule::operand(corners[p] + *offset, strip.vector + v), row[v]);
      });
      weights += pitch;
    } while (++offset < end);
  }

  static void put(Sums& sums, Strip strip, Pixels to) {
    const Panel& panel = *strip.panel;
    const auto constant = [&](const float* all, int64_t v) {
      return read<Reals>(all + (strip.vector + v) * kWidth);
    };
    if (panel.scale != nullptr) {
      each([&](int64_t p, int64_t v) {
        const Reals sum = to_reals(bit_cast<Ints>(sums[p][v]));
        sums[p][v] =
            pinned(bit_cast<Words>(fused(sum, constant(panel.scale, v), constant(panel.bias, v))));
      });
      if (panel.limit != nullptr) {
        std::array<Reals, Vectors> limits;
        repeat<Vectors>([&](int64_t v) { limits[v] = constant(panel.limit, v); });
        each([&](int64_t p, int64_t v) {
          write_bits(to.at(p, (strip.vector + v) * (kWidth / 8)), bit_cast<Reals>(sums[p][v]),
                     limits[v]);
        });
        return;
      }
    }
    to.first += strip.vector * kVectorBytes;
    each([&](int64_t p, int64_t v) { write(to.at(p, v * kVectorBytes), sums[p][v]); });
  }
};

}  // namespace mxops::engine
