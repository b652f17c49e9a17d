// The sums of a run of windows with a tile's filters, by direct convolution.
//
// A vector's lanes are filters, and a word of a window is broadcast. The filters are taken in
// chunks, each first copied to a panel in the form that the product needs. Integers wrap around on
// the way, and the operator admits only layers whose final sums fit.
#pragma once

#include "packed/windows.h"

namespace mxops::packed {

struct Panel {
  int steps = 0;
  std::array<int64_t, kMostSteps> offsets;  // From a window's corner to each step's word.
  std::array<Tile, kMostSteps> weights;
};

template <class Product, int Pixels>
[[gnu::noinline]] void multiply_tile(const Panel& panel, const Word* const* corners, int64_t shift,
                                     Word factor, bool adds, Tile* to) {
  using Sums = typename Product::Sums;
  std::array<const Word*, Pixels> windows;
  std::array<std::array<Sums, kTileVectors>, Pixels> sums;
#pragma GCC unroll 8
  for (int p = 0; p < Pixels; ++p) {
    windows[p] = corners[p] + shift;
    sums[p] = {};
  }
  int step = 0;
  do {
    const int64_t offset = panel.offsets[step];
    const Words first = panel.weights[step][0];
    const Words second = panel.weights[step][1];
#pragma GCC unroll 8
    for (int p = 0; p < Pixels; ++p) {
      const Words word = splat(windows[p][offset]);
      sums[p][0] = Product::add(sums[p][0], word, first);
      sums[p][1] = Product::add(sums[p][1], word, second);
    }
  } while (++step < panel.steps);
#pragma GCC unroll 16
  for (int i = 0; i < Pixels * kTileVectors; ++i) {
    Words& total = to[i / kTileVectors][i % kTileVectors];
    const auto sum = Product::widen(sums[i / kTileVectors][i % kTileVectors]);
    if constexpr (std::is_same_v<Sums, Reals>) {
      total = bit_cast<Words>(adds ? sum + bit_cast<Reals>(total) : sum);
    } else {
      total = adds ? sum * factor + total : sum * factor;
    }
  }
}

template <class Product>
class Summer {
 public:
  static constexpr int kChannels = Product::kChannels;
  static constexpr int kPixels = Product::kPixels;

  Summer(const Layer& layer, const Staging& staging, const Windows& windows, RunSums& sums)
      : layer_(layer), staging_(staging), windows_(windows), sums_(sums), bytes_(layer.weights) {}

  // `later` is what will be needed afterwards.
  void sum(const Word* weights, int64_t group, int64_t filter, const std::array<Lines, 2>& later) {
    const int64_t words = words_of_filter(layer_);
    const Filters filters =
        filters_at(weights + group * layer_.filters * words, layer_.filters, words, filter);
    const int64_t steps = layer_.taps() * staging_.words;
    // Codes are read 32 at a time.
    const int grain = layer_.weights.is_float() ? 1 : kWordBits / kChannels;
    const int64_t chunks = divide_up(steps, Product::most_steps(layer_) / grain * int64_t{grain});
    const int64_t chunk = divide_up(divide_up(steps, chunks), grain) * grain;
    sums_.common = {};
    for (int64_t first = 0; first < steps; first += chunk) {
      panel_.steps = static_cast<int>(std::min(chunk, steps - first));
      for_each_tap(first, [&](int64_t y, int64_t x, int64_t word, int begin, int end) {
        int64_t offset = staging_.offset_of(layer_, y, x) +
                         (group * staging_.words + word) * staging_.word_pitch;
        for (; begin < end; ++begin, offset += staging_.word_pitch) panel_.offsets[begin] = offset;
      });
      for (int plane = 0; plane < (kOfPlanes ? layer_.weights.bits : 1); ++plane) {
        const Word factor = fill_panel(filters, first, plane);
        const bool is_last = first + chunk >= steps && plane == 0;
        ahead_[1] = is_last ? later[0] : Lines{};
        ahead_[2] = is_last ? later[1] : Lines{};
        multiply_panel(factor, first > 0 || plane > 0);
        if constexpr (!kOfFloats) add_offsets(first, factor);
      }
    }
    if (staging_.has_totals) add_window_totals(group);
  }

 private:
  static constexpr bool kOfFloats = Product::kChannels == 1;
  static constexpr bool kOfBytes = Product::kChannels == kWordBytes;
  static constexpr bool kOfPlanes = Product::kChannels == kWordBits;
  static constexpr bool kCountsDifferences = std::is_same_v<Product, PlaneProduct<true>>;

  // Calls body(y, x, word, begin, end) for the panel's steps at each tap, from that word on.
  template <class Body>
  void for_each_tap(int64_t first, Body body) const {
    const int64_t tap = first / staging_.words;
    int64_t word = first % staging_.words;
    int64_t y = tap / layer_.columns.kernel;
    int64_t x = tap % layer_.columns.kernel;
    for (int begin = 0; begin < panel_.steps; word = 0) {
      const auto end =
          static_cast<int>(std::min<int64_t>(panel_.steps, begin + staging_.words - word));
      body(y, x, word, begin, end);
      begin = end;
      if (++x == layer_.columns.kernel) {
        x = 0;
        ++y;
      }
    }
  }

  // Returns what a unit of the product is worth in levels of the weights.
  Word fill_panel(const Filters filters, int64_t first, int plane) {
    const Coding coding = layer_.weights;
    const int64_t steps = panel_.steps;
    if (!kOfPlanes && !coding.is_float()) {
      constexpr int kSteps = kWordBits / kChannels;
      for (int step = 0; step < steps; step += kSteps) {
        const int64_t row = (first + step) / kSteps * coding.bits;
        for (int v = 0; v < kTileVectors; ++v) {
          put_levels(read_codes(filters, v, row, coding.bits), &panel_.weights[step], v);
        }
      }
      ask_for(filters, divide_up(first + steps, kSteps) * coding.bits,
              steps * coding.bits / kSteps);
      return bytes_.factor;
    }
    // With its top plane inverted, a signed level is in two's complement.
    const bool is_sign =
        kOfPlanes && !coding.is_odd() && coding.offset != 0 && plane == coding.bits - 1;
    const int planes = kOfPlanes ? coding.bits : 1;
    const Word inversion = is_sign ? ~Word{0} : 0;
    for (int step = 0; step < steps; ++step) {
      const int64_t row = (first + step) * planes + plane;
      panel_.weights[step] = {filters.row(row, 0) ^ inversion, filters.row(row, 1) ^ inversion};
    }
    ask_for(filters, (first + steps) * planes + plane * steps, steps);
    return (is_sign || kCountsDifferences ? -Word{1} : 1) << plane;
  }

  // As bytes, or as floats for an input that is not quantized.
  void put_levels(const std::array<Words, kByteBits>& quads, Tile* to, int vector) const {
    const ByteLevels bytes = bytes_;
    const Coding coding = layer_.weights;
#pragma GCC unroll 32
    for (int i = 0; i < kWordBits / kChannels; ++i) {
      if constexpr (kOfFloats) {
        const Words codes = quads[i / kWordBytes] >> i % kWordBytes * kByteBits & 0xff;
        const Words levels = (coding.is_odd() ? codes + codes : codes) + coding.offset;
        to[i][vector] = bit_cast<Words>(convert<Reals>(bit_cast<Vec<int32_t>>(levels)));
      } else {
        to[i][vector] = bytes.of(quads[i]);
      }
    }
  }

  // The next chunk, or the next block, follows in memory.
  void ask_for(const Filters& filters, int64_t row, int64_t rows) {
    const int64_t bytes = filters.pitch * kWordBytes;
    ahead_[0] = {filters.first, row + rows, bytes, kTileFilters * int64_t{kWordBytes}, row};
  }

  void multiply_panel(Word factor, bool adds) {
    const int count = windows_.count;
    const int64_t tiles = divide_up(count, Product::kPixels);
    std::array<int64_t, 3> shares;
    for (size_t i = 0; i < shares.size(); ++i) {
      shares[i] = divide_up(ahead_[i].rows - ahead_[i].done, tiles);
    }
    factor *= layer_.input.quantizer.multiplier;
    for (int pixel = 0; pixel < count;) {
      for (size_t i = 0; i < shares.size(); ++i) ahead_[i].prefetch(shares[i]);
      const bool is_tile = count - pixel > 2;
      const auto multiply =
          is_tile ? multiply_tile<Product, Product::kPixels> : multiply_tile<Product, 1>;
      for (int plane = 0; plane < staging_.planes; ++plane) {
        multiply(panel_, &windows_.corners[pixel], plane * staging_.plane_pitch, factor << plane,
                 adds || plane > 0, &sums_.of_pixel[pixel]);
      }
      pixel += is_tile ? Product::kPixels : 1;
    }
  }

  // The products of the steps from `begin` to `end` with one word, but `last` at the last of them.
  [[nodiscard]] Tile probe(int begin, int end, Word word, Word last) const {
    std::array<typename Product::Sums, kTileVectors> sums{};
    for (int step = begin; step < end; ++step) {
      const Words words = splat(step + 1 < end ? word : last);
      sums = {Product::add(sums[0], words, panel_.weights[step][0]),
              Product::add(sums[1], words, panel_.weights[step][1])};
    }
    return {Product::widen(sums[0]), Product::widen(sums[1])};
  }

  // A word of ones in the first so many channels.
  static Word ones(int channels) {
    if (channels == Product::kChannels) return kOfPlanes ? ~Word{0} : kLowBits;
    Word word = 0;
    for (int i = 0; i < channels; ++i) word |= Word{1} << (kOfPlanes ? bit_of_channel(i) : 8 * i);
    return word;
  }

  // The panel was multiplied by codes. The input's offset takes the sum of the levels at each tap.
  void add_offsets(int64_t first, Word factor) {
    const Quantizer& input = layer_.input.quantizer;
    const Word of_zeros = -factor * input.multiplier * input.top_code();
    if (input.offset == 0 && layer_.padding_level == 0) {
      if (kCountsDifferences) add_to(sums_.common, probe(0, panel_.steps, 0, 0), of_zeros);
      return;
    }
    const auto in_last_word = static_cast<int>((layer_.channels - 1) % Product::kChannels + 1);
    const Word last_word = ones(in_last_word);
    const Word full_word = ones(Product::kChannels);
    for_each_tap(first, [&](int64_t y, int64_t x, int64_t word, int begin, int end) {
      const bool ends_tap = word + end - begin == staging_.words;
      Tile levels{};
      add_to(levels, probe(begin, end, full_word, ends_tap ? last_word : full_word), factor);
      if constexpr (kCountsDifferences) {
        const Tile at_zero = probe(begin, end, 0, 0);
        add_to(sums_.common, at_zero, of_zeros);
        add_to(levels, at_zero, -factor);
      }
      if (staging_.has_totals) {
        const Word channels =
            (end - begin - 1) * kWordBytes + (ends_tap ? in_last_word : kWordBytes);
        add_to(levels, {splat(channels), splat(channels)}, bytes_.rest);
      }
      add_to(sums_.common, levels, input.offset);
      add_at_padding(layer_, windows_, y, x, levels, sums_);
    });
  }

  // What the weights' levels have beyond their bytes, times the codes.
  void add_window_totals(int64_t group) {
    if (totals_of_ != std::pair(windows_.first, group)) {
      totals_of_ = {windows_.first, group};
      const Word factor = bytes_.rest * layer_.input.quantizer.multiplier;
      for (int pixel = 0; pixel < windows_.count; ++pixel) {
        totals_[pixel] = windows_.total(layer_, staging_, pixel, group) * factor;
      }
    }
    for (int pixel = 0, count = windows_.count; pixel < count; ++pixel) {
      const Words total = splat(totals_[pixel]);
      add_to(sums_.of_pixel[pixel], {total, total}, 1);
    }
  }

  Panel panel_;
  const Layer& layer_;
  const Staging& staging_;
  const Windows& windows_;
  RunSums& sums_;
  ByteLevels bytes_;
  std::array<Lines, 3> ahead_;
  std::array<Word, kMostPixels> totals_;
  std::pair<int64_t, int64_t> totals_of_{-1, -1};
};

}  // namespace mxops::packed
