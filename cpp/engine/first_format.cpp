#include "engine/first_format.h"

#include <cstring>

namespace mxops::engine {
namespace {

constexpr int64_t kBlockFilters = 32;
constexpr int64_t kWordBits = 32;
constexpr int64_t kWordBytes = 4;

int64_t filled_channels(const FirstLayout& layout) { return round_up(layout.channels, kWordBytes); }

const uint8_t* word_of(const FirstLayout& layout, const uint8_t* stored, int64_t filter,
                       int64_t index) {
  const int64_t words =
      layout.bits == kFloatBits
          ? layout.taps * layout.channels
          : divide_up(layout.taps * filled_channels(layout), kWordBits) * layout.bits;
  const int64_t in_group = layout.filters / layout.groups;
  const int64_t in_block = filter % in_group % kBlockFilters;
  const int64_t width = std::min(kBlockFilters, in_group - filter % in_group + in_block);
  return stored + ((filter - in_block) * words + index * width + in_block) * kWordBytes;
}

// By tap and channel, with the filling.
std::vector<uint8_t> read_filter(const FirstLayout& layout, const uint8_t* stored, int64_t filter) {
  std::vector<uint8_t> codes(round_up(layout.taps * filled_channels(layout), kWordBits));
  if (layout.groups > 1 && layout.channels == 1 && layout.filters == layout.groups) {
    const FirstLayout rows{divide_up(layout.filters, kWordBits) * layout.taps, 1, 1, kWordBits,
                           layout.bits};
    for (int64_t tap = 0; tap < layout.taps; ++tap) {
      const int64_t row = filter / kWordBits * layout.taps + tap;
      codes[tap * kWordBytes] = read_codes(rows, stored, row, 0)[filter % kWordBits];
    }
    return codes;
  }
  for (int64_t index = 0; index < static_cast<int64_t>(codes.size()) / kWordBits; ++index) {
    std::memcpy(&codes[index * kWordBits], read_codes(layout, stored, filter, index).data(),
                kWordBits);
  }
  return codes;
}

}  // namespace

std::array<uint8_t, 32> read_codes(const FirstLayout& layout, const uint8_t* stored, int64_t filter,
                                   int64_t index) {
  std::array<uint32_t, 8> quads{};
  for (int plane = 0; plane < layout.bits; ++plane) {
    uint32_t word = 0;
    std::memcpy(&word, word_of(layout, stored, filter, index * layout.bits + plane), kWordBytes);
    for (int i = 0; i < 8; ++i) quads[i] |= (word >> i & 0x01010101) << plane;
  }
  std::array<uint8_t, 32> codes;
  std::memcpy(codes.data(), quads.data(), codes.size());
  return codes;
}

void append_weights(const FirstLayout& layout, const uint8_t* stored,
                    std::vector<uint8_t>& numbers) {
  uint32_t waiting = 0;
  int waiting_bits = 0;
  for (int64_t filter = 0; filter < layout.filters; ++filter) {
    if (layout.bits == kFloatBits) {
      for (int64_t i = 0; i < layout.taps * layout.channels; ++i) {
        const uint8_t* word = word_of(layout, stored, filter, i);
        numbers.insert(numbers.end(), word, word + kWordBytes);
      }
      continue;
    }
    const std::vector<uint8_t> codes = read_filter(layout, stored, filter);
    for (int64_t tap = 0; tap < layout.taps; ++tap) {
      for (int64_t channel = 0; channel < layout.channels; ++channel) {
        waiting |= codes[tap * filled_channels(layout) + channel] << waiting_bits;
        waiting_bits += layout.bits;
        if (waiting_bits < 8) continue;
        numbers.push_back(static_cast<uint8_t>(waiting));
        waiting >>= 8;
        waiting_bits -= 8;
      }
    }
  }
  numbers.push_back(static_cast<uint8_t>(waiting));
}

}  // namespace mxops::engine
