// The inner loops: a tile of some pixels by some vectors of filters, whose sums stay in registers.
#include "engine/vector/lanes.h"
#include "simd/cpu.h"
#include "simd/shuffle.h"

namespace mxops::engine {
namespace {

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
constexpr bool kHasDot = true;
#else
constexpr bool kHasDot = false;
#endif
#ifdef __AVX512VPOPCNTDQ__
constexpr bool kCountsBits = true;
#else
constexpr bool kCountsBits = false;
#endif
constexpr bool kHasPairs = kVectorBytes > 16;

#ifdef __AVX512F__
using Register = __m512i;
#define MXOPS_INTRINSIC(name, ...) _mm512_##name(__VA_ARGS__)
#elif defined(__AVX2__)
using Register = __m256i;
#define MXOPS_INTRINSIC(name, ...) _mm256_##name(__VA_ARGS__)
#elif defined(__SSE2__)
using Register = __m128i;
#define MXOPS_INTRINSIC(name, ...) _mm_##name(__VA_ARGS__)
#endif

// Two products of 16 bits in each lane.
Words pair_products(Shorts a, Shorts b) {
#ifdef __SSE2__
  return bit_cast<Words>(MXOPS_INTRINSIC(madd_epi16, bit_cast<Register>(a), bit_cast<Register>(b)));
#else
  const auto low = [](Shorts x) { return bit_cast<Ints>(bit_cast<Words>(x) << 16) >> 16; };
  const auto high = [](Shorts x) { return bit_cast<Ints>(x) >> 16; };
  return bit_cast<Words>(low(a) * low(b) + high(a) * high(b));
#endif
}

// Otherwise GCC regroups a tile's additions, and runs out of registers.
Words pinned(Words sum) {
#ifdef __SSE2__
  asm("" : "+v"(sum));
#endif
  return sum;
}

struct Widened {
  static constexpr int kVectors = kRegisters / 8;
  [[maybe_unused]] static constexpr int kPixels = 4;

  static Words operand(const uint8_t* word, int64_t /*vector*/) {
    return splat(read<uint32_t>(word));
  }

  static Words add(Words sum, Words codes, Words weights) {
    using Halves = Vec<uint16_t>;
    const auto even_codes = bit_cast<Shorts>(bit_cast<Halves>(codes) & 0xff);
    const auto odd_codes = bit_cast<Shorts>(bit_cast<Halves>(codes) >> 8);
    const Shorts even_weights = bit_cast<Shorts>(bit_cast<Halves>(weights) << 8) >> 8;
    return pinned(sum + pair_products(even_codes, even_weights) +
                  pair_products(odd_codes, bit_cast<Shorts>(weights) >> 8));
  }
};

struct Quads : Widened {
  static constexpr int kPixels = kHasDot || kRegisters == 32 ? 6 : 4;

  // In assembly, because GCC copies the sum around the intrinsic.
  static Words add(Words sum, Words codes, Words weights) {
#ifdef __AVX512VNNI__
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes), "v"(weights));
#elif defined(__AVXVNNI__)
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(codes), "x"(weights));
#elif defined(__AVX2__)
    const Register pairs =
        MXOPS_INTRINSIC(maddubs_epi16, bit_cast<Register>(codes), bit_cast<Register>(weights));
    sum = pinned(sum + pair_products(bit_cast<Shorts>(pairs), splat<int16_t>(1)));
#else
    sum = Widened::add(sum, codes, weights);
#endif
    return sum;
  }
};

struct Pairs : Quads {
  static Words add(Words sum, Words values, Words weights) {
#ifdef __AVX512VNNI__
    asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(values), "v"(weights));
#elif defined(__AVXVNNI__)
    asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(values), "x"(weights));
#else
    sum = pinned(sum + pair_products(bit_cast<Shorts>(values), bit_cast<Shorts>(weights)));
#endif
    return sum;
  }
};

// Vector v has weights only for byte v of each lane, so it sums the channels v, v + 4, and so on.
struct Lanes : Quads {
  static Words operand(const uint8_t* word, int64_t /*vector*/) { return read<Words>(word); }
};

struct Float : Widened {
  static constexpr int kPixels = kHasPairs ? 6 : 1;

  static Words add(Words sum, Words values, Words weights) {
    return pinned(bit_cast<Words>(
        fused(bit_cast<Reals>(values), bit_cast<Reals>(weights), bit_cast<Reals>(sum))));
  }
};

struct FloatLanes : Float {
  static constexpr int kVectors = 1;

  static Words operand(const uint8_t* word, int64_t vector) {
    return read<Words>(word + vector * kVectorBytes);
  }
};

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

void fetch(Ahead& ahead) {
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
  int row;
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

#ifdef __AVX2__
struct Signs {
  static constexpr int kVectors = 2;
  static constexpr int kPixels = kRegisters == 32 ? 4 : 2;
};

Words count_bits(Words bits) {
#ifdef __AVX512VPOPCNTDQ__
  return bit_cast<Words>(_mm512_popcnt_epi32(bit_cast<Register>(bits)));
#else
  using Octets = Vec<uint8_t>;
  const Octets nibbles = lane_numbers<Octets>() & 15;
  const Octets counts = nibbles - (nibbles >> 1) - (nibbles >> 2) - (nibbles >> 3);
  const auto look_up = [&](Words indices) {
    return bit_cast<Words>(MXOPS_INTRINSIC(shuffle_epi8, bit_cast<Register>(counts),
                                           bit_cast<Register>(indices & 0x0f0f0f0f)));
  };
  return Quads::add(Words{}, look_up(bits) + look_up(bits >> 4), splat(0x01010101U));
#endif
}

// Adds the bits in which two words differ from their weights to `ones`, and gives the carry.
Words carry_of(Words& ones, Words first, Words first_weights, Words second, Words second_weights) {
#ifdef __AVX512F__
  const auto all = [](Words x) { return bit_cast<Register>(x); };
  const Register between =
      _mm512_ternarylogic_epi32(all(first), all(ones), all(first_weights), 0x96);
  const Register after = _mm512_ternarylogic_epi32(all(second), between, all(second_weights), 0x96);
  const Register carry = _mm512_ternarylogic_epi32(all(ones), between, after, 0x74);
  ones = bit_cast<Words>(after);
  return bit_cast<Words>(carry);
#else
  const Words between = ones ^ first ^ first_weights;
  const Words after = between ^ second ^ second_weights;
  const Words carry = (between & ~after) | (ones & ~between);
  ones = after;
  return carry;
#endif
}

// A carry-save adder needs one population count for two words.
template <int Count, int Vectors>
void multiply_tile(Strip strip, const uint8_t* const* all_corners, Pixels to, Ahead& ahead,
                   Signs /*rule*/) {
  using Ours = Tile<Count, Vectors>;
  const auto corners = Ours::first_of(all_corners);
  typename Ours::Sums ones;
  typename Ours::Sums twos;
  const int64_t pitch = strip.pitch();
  const uint8_t* weights = strip.weights();
  const int32_t* offset = strip.panel->offsets;
  const int32_t* end = offset + strip.panel->runs->end;  // It has one run.
  const auto word = [&](int64_t p, int i) { return splat(read<uint32_t>(corners[p] + offset[i])); };
  const auto weight = [&](int64_t v, int64_t i) {
    return read<Words>(weights + i * pitch + v * kVectorBytes);
  };
  const int64_t first_words = 2 - ((end - offset) & 1);
  Ours::each([&](int64_t p, int64_t v) {
    ones[p][v] = word(p, 0) ^ weight(v, 0);
    twos[p][v] = Words{};
  });
  if (first_words == 2) {
    Ours::each([&](int64_t p, int64_t v) {
      const Words both = ones[p][v] ^ word(p, 1) ^ weight(v, 1);
      twos[p][v] = count_bits(ones[p][v] & ~both);
      ones[p][v] = both;
    });
  }
  weights += first_words * pitch;
  for (offset += first_words; offset < end; offset += 2, weights += 2 * pitch) {
    fetch(ahead);
    Ours::each([&](int64_t p, int64_t v) {
      const Words carry = carry_of(ones[p][v], word(p, 0), weight(v, 0), word(p, 1), weight(v, 1));
      twos[p][v] = pinned(twos[p][v] + count_bits(carry));
    });
  }
  Ours::each([&](int64_t p, int64_t v) { twos[p][v] += twos[p][v] + count_bits(ones[p][v]); });
  if (strip.panel->doublings != 0)
    Ours::each([&](int64_t p, int64_t v) { twos[p][v] += twos[p][v]; });
  Ours::each([&](int64_t p, int64_t v) { twos[p][v] = strip.start(v) - twos[p][v]; });
  Ours::put(twos, strip, to);
}
#endif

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
  for (const int row : {1, 2, 0, 3}) {
    multiply_vectors(Joined<Bytewise>{{}, row}, {positions + 4 * row, 0}, tiles, count,
                     {rows, 2 * kSumsBytes}, ahead);
  }
}

}  // namespace mxops::engine
