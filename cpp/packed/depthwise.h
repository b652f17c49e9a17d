// The sums of a depthwise convolution. A vector's lanes are channels, each with its own filter.
#pragma once

#include "packed/windows.h"

namespace mxops::packed {

// The input is staged as if it had one group, with the channels last. A tile at the last channels
// reads beyond them, within the scratch, into lanes that are not used.
class DepthwiseSummer {
 public:
  static constexpr int kChannels = kWordBytes;
  static constexpr int kPixels = 4;

  DepthwiseSummer(const Layer& layer, const Staging& staging, const Windows& windows, RunSums& sums)
      : layer_(layer), staging_(staging), windows_(windows), sums_(sums) {}

  void sum(const Word* weights, int64_t /*group*/, int64_t channel,
           const std::array<Lines, 2>& /*later*/) {
    const Quantizer& input = layer_.input.quantizer;
    sums_.common = {};
    for (int64_t first = 0; first < layer_.taps(); first += kMostTaps) {
      const auto taps = static_cast<int>(std::min<int64_t>(kMostTaps, layer_.taps() - first));
      for (int i = 0; i < taps; ++i) {
        const Tile levels = read_levels(weights, channel, first + i);
        offsets_[i] = staging_.offset_of(layer_, tap_y(first + i), tap_x(first + i)) * kWordBytes;
        factors_[i] = {};
        add_to(factors_[i], levels, input.multiplier);
        add_to(sums_.common, levels, input.offset);
        levels_[i] = levels;
      }
      multiply(channel, taps, first > 0);
      for (int i = 0; i < taps; ++i) {
        add_at_padding(layer_, windows_, tap_y(first + i), tap_x(first + i), levels_[i], sums_);
      }
    }
  }

 private:
  static constexpr int kMostTaps = 32;

  [[nodiscard]] int64_t tap_y(int64_t tap) const { return tap / layer_.columns.kernel; }
  [[nodiscard]] int64_t tap_x(int64_t tap) const { return tap % layer_.columns.kernel; }

  // The weights lie in a matrix that has a row for each 32 channels at each tap.
  [[nodiscard]] Tile read_levels(const Word* weights, int64_t channel, int64_t tap) const {
    const Coding& coding = layer_.weights;
    const int64_t rows = divide_up(layer_.channels, kWordBits) * layer_.taps();
    const Filters row =
        filters_at(weights, rows, coding.bits, channel / kWordBits * layer_.taps() + tap);
    Tile levels;
    for (int v = 0; v < kTileVectors; ++v) {
      const Words lanes =
          lane_numbers<Words>() + static_cast<Word>(channel % kWordBits + int64_t{v} * kWidth);
      Words codes{};
      for (int plane = 0; plane < coding.bits; ++plane) {
        codes |= (splat(row.first[plane * row.pitch]) >> bit_of_channel(lanes) & 1) << plane;
      }
      levels[v] = codes * coding.multiplier + coding.offset;
    }
    return levels;
  }

  // The upper half of a code's word is 0, so a product of pairs is one product.
  void multiply(int64_t channel, int taps, bool adds) {
    for (int pixel = 0, count = windows_.count; pixel < count; pixel += kPixels) {
      std::array<Tile, kPixels> sums{};
      for (int tap = 0; tap < taps; ++tap) {
#pragma GCC unroll 8
        for (int i = 0; i < kPixels * kTileVectors; ++i) {
          const int p = i / kTileVectors;
          const int v = i % kTileVectors;
          const auto* corner = reinterpret_cast<const uint8_t*>(windows_.corners[pixel + p]);
          const Words codes =
              load_codes(corner + channel + offsets_[tap] + int64_t{v} * kWidth, kWidth);
          sums[p][v] += multiply_pairs(bit_cast<Shorts>(codes), bit_cast<Shorts>(factors_[tap][v]));
        }
      }
#pragma GCC unroll 4
      for (int p = 0; p < kPixels; ++p) {
        if (adds) add_to(sums[p], sums_.of_pixel[pixel + p], 1);
        sums_.of_pixel[pixel + p] = sums[p];
      }
    }
  }

  std::array<Tile, kMostTaps> levels_{};
  std::array<Tile, kMostTaps> factors_{};
  std::array<int64_t, kMostTaps> offsets_{};
  const Layer& layer_;
  const Staging& staging_;
  const Windows& windows_;
  RunSums& sums_;
};

}  // namespace mxops::packed
