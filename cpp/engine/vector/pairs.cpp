// Prepares an input of bits for the tile in bits.h.
#include "engine/vector/bits.h"

namespace mxops::engine {

void pair_up(const uint8_t* words, int64_t bytes, int factor, uint8_t* pairs, uint8_t* counts) {
  const Words each = factor_of(factor);
  for (int64_t i = 0; i < bytes; i += kVectorBytes) {
    const auto both = read<Vec<uint64_t>>(words + i);
    const auto pair = bit_cast<Words>(both ^ (both << kWordBits));
    write(pairs + i, pair);
    write(counts + i, add_bits(Words{}, pair, each));
  }
}

[[gnu::flatten]] void add_neighbours(uint8_t* counts, int64_t bytes, int64_t stride,
                                     const std::vector<int64_t>& offsets) {
  stride = std::max<int64_t>(stride, kVectorBytes);
  for (uint8_t* at = counts; at < counts + bytes; at += kNeighboursAtOnce * stride) {
    std::array<Words, kNeighboursAtOnce> sums{};
    for (const int64_t offset : offsets) {
      repeat<kNeighboursAtOnce>(
          [&](int64_t i) { sums[i] += read<Words>(at + offset + i * stride); });
    }
    repeat<kNeighboursAtOnce>([&](int64_t i) { write(at + i * stride, sums[i]); });
  }
}

}  // namespace mxops::engine
