// The inner loops: they take a panel through some pixels, tile by tile.
#include "engine/vector/bits.h"
#include "simd/cpu.h"
#include "simd/shuffle.h"

namespace mxops::engine {
namespace {

template <int Count, int Vectors, class Rule>
void multiply_tile(Strip strip, const uint8_t* const* all_corners, Pixels to, Ahead& ahead,
                   Rule /*rule*/) {
  using Ours = Tile<Count, Vectors>;
  const auto corners = Ours::first_of(all_corners);
  typename Ours::Sums sums;
  Ours::start(sums, strip);
  const Range* run = strip.panel->runs;
  do {
    Ours::template add<Rule>(sums, strip, *run, corners, ahead);
  } while ((++run)->end > 0);
  Ours::put(sums, strip, to);
}

// For a row of four positions of Winograd's F(2x2, 3x3). A "pixel" is a tile of its results.
template <class Rule>
struct Joined : Rule {
  int64_t row;
};

// The middle positions go into both of a row's results. The outer ones are added on top.
template <int Count, int Vectors, class Rule>
void multiply_tile(Strip strip, const uint8_t* const* all_corners, Pixels to, Ahead& ahead,
                   Joined<Rule> rule) {
  using Ours = Tile<Count, Vectors>;
  const auto corners = Ours::first_of(all_corners);
  typename Ours::Sums sums;
  std::array<Words, size_t{Count} * Vectors> memory;
  Words* kept = memory.data();
  const auto add = [&](int position) {
    asm("" : "+r"(kept) : : "memory");  // Or GCC would give them the registers of the sums.
    const Strip part{strip.panel + position, strip.vector};
    if (position == 1 || position == 2) Ours::start(sums, part);
    Ours::template add<Rule>(sums, part, {0, part.panel->runs->end}, corners, ahead);
  };
  // The rows are joined in the same way.
  const auto put = [&](int64_t column) {
    const auto at = [&](int64_t row, int64_t p, int64_t v) {
      return to.first + row * kTileRowBytes + (2 * p + column) * kSumsBytes +
             (strip.vector + v) * kVectorBytes;
    };
    if (rule.row == 1) {
      Ours::each([&](int64_t p, int64_t v) { write(at(0, p, v), sums[p][v]); });
    } else if (rule.row == 2) {
      Ours::each([&](int64_t p, int64_t v) {
        const auto earlier = read<Words>(at(0, p, v));
        write(at(0, p, v), earlier + sums[p][v]);
        write(at(1, p, v), earlier - sums[p][v]);
      });
    } else {
      // The transformed weights are four times too large, which keeps them whole.
      const int64_t row = rule.row == 0 ? 0 : 1;
      Ours::each([&](int64_t p, int64_t v) {
        write(at(row, p, v), bit_cast<Ints>(read<Words>(at(row, p, v)) + sums[p][v]) >> 2);
      });
    }
  };
  add(1);
  Ours::each([&](int64_t p, int64_t v) { kept[p * Vectors + v] = sums[p][v]; });
  add(2);
  Ours::each([&](int64_t p, int64_t v) {
    const Words earlier = kept[p * Vectors + v];
    kept[p * Vectors + v] = earlier - sums[p][v];
    sums[p][v] = pinned(sums[p][v] + earlier);
  });
  add(0);
  put(0);
  Ours::each([&](int64_t p, int64_t v) { sums[p][v] = kept[p * Vectors + v]; });
  add(3);
  put(1);
}

// Some tiles are a pixel lower, or else the last of 49 would have all the weights to itself.
template <class Rule, int Vectors, int Count>
[[gnu::flatten, gnu::noinline]] void multiply_pixels(Rule rule, Strip strip,
                                                     const uint8_t* const* corners, int64_t count,
                                                     Pixels sums, Ahead& shared) {
  constexpr int kLower = Vectors == Rule::kVectors ? Count - 1 : Count / 2;
  const int64_t spared = kLower == Count - 1 ? (Count - count % Count) % Count * kLower : 0;
  Ahead ahead{shared.address, shared.step, 0};
  for (; count >= Count + spared;
       count -= Count, corners += Count, sums.first = sums.at(Count, 0)) {
    multiply_tile<Count, Vectors>(strip, corners, sums, ahead, rule);
  }
  shared.move_to(ahead.address);
  if constexpr (Count > 1) {
    if (count > 0)
      multiply_pixels<Rule, Vectors, kLower>(rule, strip, corners, count, sums, shared);
  }
}

template <class Rule, int Vectors = Rule::kVectors>
void multiply_vectors(Rule rule, Strip strip, const uint8_t* const* corners, int64_t count,
                      Pixels sums, Ahead& ahead) {
  // A narrow tile takes more pixels, to have enough sums under way.
  constexpr int kPixels = Vectors < Rule::kVectors && Rule::kPixels > 2 ? 8 : Rule::kPixels;
  for (; strip.vector + Vectors <= strip.panel->vectors; strip.vector += Vectors) {
    multiply_pixels<Rule, Vectors, kPixels>(rule, strip, corners, count, sums, ahead);
  }
  if constexpr (Vectors > 1)
    multiply_vectors<Rule, Vectors / 2>(rule, strip, corners, count, sums, ahead);
}

using Bytewise = std::conditional_t<kHasPairs, Quads, Widened>;

// Puts the sums of `Lanes` in the order of their channels.
[[gnu::flatten]] void sort_lanes(Pixels sums, int64_t count) {
  for (uint8_t* pixel = sums.first; pixel < sums.at(count, 0); pixel += sums.pitch) {
    std::array<Words, kPanelVectors> vectors;
    repeat<kPanelVectors>([&](int64_t v) { vectors[v] = read<Words>(pixel + v * kVectorBytes); });
    vectors = interleave(vectors);
    repeat<kPanelVectors>([&](int64_t v) { write(pixel + v * kVectorBytes, vectors[v]); });
  }
}

}  // namespace

Abilities abilities() {
  static const bool kIsHalved = kVectorBytes == 64 && is_zen4();
  return {kWidth, kHasPairs, kHasDot, kCountsBits, kIsHalved};
}

void multiply(const Panel& panel, const uint8_t* const* corners, int64_t count, Pixels sums,
              Ahead& ahead) {
  const auto by = [&](auto rule) {
    multiply_vectors(rule, {&panel, 0}, corners, count, sums, ahead);
  };
  const Product product = panel.product;
  if (product == Product::kQuads) {
    by(Bytewise{});
  } else if (product == Product::kPairs) {
    by(Pairs{});
  } else if (product == Product::kLanes) {
    for (int64_t vector = 0; vector < kPanelVectors; vector += Lanes::kVectors) {
      multiply_pixels<Lanes, Lanes::kVectors, Lanes::kPixels>({}, {&panel, vector}, corners, count,
                                                              sums, ahead);
    }
    sort_lanes(sums, count);
  } else if (product == Product::kFloat) {
    by(Float{});
  } else if (product == Product::kFloatLanes) {
    by(FloatLanes{});
#ifdef __AVX2__
  } else if (product == Product::kBits) {
    by(Signs{});
#endif
  } else if constexpr (!kHasDot) {
    by(Widened{});
  }
}

void multiply_small_tiles(const Panel* positions, const uint8_t* const* tiles, int64_t count,
                          uint8_t* rows, Ahead& ahead) {
  for (const int64_t row : {1, 2, 0, 3}) {
    multiply_vectors(Joined<Bytewise>{{}, row}, {positions + 4 * row, 0}, tiles, count,
                     {rows, 2 * kSumsBytes}, ahead);
  }
}

}  // namespace mxops::engine
