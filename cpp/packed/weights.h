// Reading the stored weights. Parameters change in place, so nothing read here outlives a call.
#pragma once

#include "packed/products.h"

namespace mxops::packed {

constexpr int kBlockFilters = 32;
constexpr int kByteBits = 8;

// Some neighbouring filters of a block. Row r has the r-th word of each.
struct Filters {
  const Word* first;
  int64_t pitch;
  int count;

  [[nodiscard]] Words row(int64_t index, int vector) const {
    const int lanes = lanes_left(count - vector * kWidth);
    return lanes > 0 ? load<Word>(first + index * pitch + int64_t{vector} * kWidth, lanes)
                     : Words{};
  }
};

// A tile's filters from `filter` on, in a matrix of `filters` that have `words` words each.
inline Filters filters_at(const Word* matrix, int64_t filters, int64_t words, int64_t filter) {
  const int64_t block = filter / kBlockFilters * kBlockFilters;
  return {matrix + block * words + (filter - block),
          std::min<int64_t>(kBlockFilters, filters - block),
          static_cast<int>(std::min<int64_t>(kTileFilters, filters - filter))};
}

inline int64_t words_of_filter(const Layer& layer) {
  const int64_t length = layer.taps() * layer.stored_channels();
  return layer.weights.is_float() ? length : divide_up(length, kWordBits) * layer.weights.bits;
}

template <int Distance>
void swap_bits(std::array<Words, kByteBits>& rows, Word low_mask) {
#pragma GCC unroll 8
  for (int i = 0; i < kByteBits; ++i) {
    if ((i & Distance) != 0) continue;
    const Words low = rows[i];
    const Words high = rows[i + Distance];
    rows[i] = (low & low_mask) | (high << Distance & ~low_mask);
    rows[i + Distance] = (low >> Distance & low_mask) | (high & ~low_mask);
  }
}

// The 32 codes whose planes begin at `row`, as eight words of four bytes: a transposition of bits.
inline std::array<Words, kByteBits> read_codes(const Filters& filters, int vector, int64_t row,
                                               int bits) {
  std::array<Words, kByteBits> rows;
#pragma GCC unroll 8
  for (int plane = 0; plane < kByteBits; ++plane) {
    rows[plane] = plane < bits ? filters.row(row + plane, vector) : Words{};
  }
  swap_bits<4>(rows, 0x0f0f0f0f);
  swap_bits<2>(rows, 0x33333333);
  swap_bits<1>(rows, 0x55555555);
  return rows;
}

// How levels become signed bytes: level = factor * byte + rest. Only some of 8 bits need the two.
struct ByteLevels {
  explicit ByteLevels(const Coding& coding)
      : doubles(coding.bits < kByteBits && coding.is_odd()),
        shift(coding.bits < kByteBits ? coding.offset : -128),
        factor(doubles ? 1 : coding.multiplier),
        rest(coding.offset - factor * shift) {}

  [[nodiscard]] Words of(Words codes) const {
    return bit_cast<Words>(bit_cast<Bytes>(doubles ? codes + codes : codes) +
                           static_cast<uint8_t>(shift));
  }

  bool doubles;
  int shift;
  int factor;
  int rest;
};

}  // namespace mxops::packed
