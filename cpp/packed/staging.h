// Staging: the input is quantized, padded with zeros and put into words, once for all filters.
#pragma once

#include "packed/weights.h"

namespace mxops::packed {

// A staged row has a stretch for each plane, and then perhaps each group's sum of codes at each
// column. In a stretch, words and columns nest as the input's channels and columns do, so nothing
// is transposed, except for a depthwise layer. Pitches are in words.
struct Staging {
  Staging(const Layer& layer, int channels_of_word)
      : word_channels(channels_of_word),
        planes(channels_of_word == kWordBits ? layer.input.quantizer.bits : 1),
        has_totals(channels_of_word == kWordBytes && !layer.is_depthwise &&
                   ByteLevels(layer.weights).rest != 0),
        by_columns(layer.input.form == Form::kChannelsFirst && !layer.is_depthwise),
        words(divide_up(layer.stored_channels(), channels_of_word)),
        word_pitch(by_columns ? layer.columns.padded() : 1),
        column_pitch(by_columns ? 1 : layer.groups * words),
        plane_pitch(layer.groups * words * layer.columns.padded()),
        row_pitch(planes * plane_pitch + (has_totals ? layer.groups * layer.columns.padded() : 0)) {
  }

  // From a window's corner to a tap.
  [[nodiscard]] int64_t offset_of(const Layer& layer, int64_t y, int64_t x) const {
    return y * layer.rows.dilation * row_pitch + x * layer.columns.dilation * column_pitch;
  }

  int word_channels;
  int planes;
  bool has_totals;
  bool by_columns;  // Neighbouring words are of neighbouring columns.
  int64_t words;    // Of a group at one pixel.
  int64_t word_pitch;
  int64_t column_pitch;
  int64_t plane_pitch;
  int64_t row_pitch;
};

class Stager {
 public:
  Stager(const Layer& layer, const Arrays& arrays, const Staging& staging)
      : layer_(layer), arrays_(arrays), staging_(staging), coder_(layer.input.quantizer) {}

  // `index` counts the padded rows of all images.
  void stage_row(int64_t index) const {
    const Axis& rows = layer_.rows;
    const int64_t image = index / rows.padded();
    const int64_t padded_row = index % rows.padded();
    if (rows.kernel == 1 && padded_row % rows.stride != 0) return;  // No window reads it.
    Word* row = arrays_.staged + index * staging_.row_pitch;
    std::memset(row, 0, staging_.row_pitch * sizeof(Word));
    const int64_t y = padded_row - rows.pad;
    if (y < 0 || y >= rows.input) return;

    Word* to = row + layer_.columns.pad * staging_.column_pitch;
    const int64_t start = image * layer_.input_pixels() * layer_.all_channels();
    if (layer_.input.form == Form::kChannelsFirst) {
      stage_channels_first(floats() + start + y * layer_.columns.input, to);
    } else {
      stage_channels_last(start + y * layer_.columns.input * layer_.all_channels(), to);
    }
    if (staging_.has_totals) add_up_codes(row);
  }

 private:
  [[nodiscard]] const float* floats() const {
    return reinterpret_cast<const float*>(arrays_.input);
  }

  // Lanes are columns.
  void stage_channels_first(const float* from, Word* to) const {
    for (int64_t group = 0; group < layer_.groups; ++group) {
      for (int64_t word = 0; word < staging_.words; ++word, to += staging_.word_pitch) {
        const int64_t first = word * staging_.word_channels;
        const auto channels =
            static_cast<int>(std::min<int64_t>(staging_.word_channels, layer_.channels - first));
        for (int64_t x = 0; x < layer_.columns.input && channels > 0; x += kWidth) {
          const int lanes = lanes_left(layer_.columns.input - x);
          stage_columns(from + x, group * layer_.channels + first, channels,
                        to + x * staging_.column_pitch, lanes);
        }
      }
    }
  }

  void stage_columns(const float* from, int64_t first, int channels, Word* to, int lanes) const {
    // So many channels are more streams than the processor follows by itself.
    const int64_t ahead = layer_.columns.input * kWordBytes + kLineBytes;
    const auto value = [&](int64_t channel) {
      const float* place = from + channel * layer_.input_pixels();
      prefetch_ahead(place, ahead);
      return load<float>(place, lanes);
    };
    const auto quad = [&](int start) {
      Words codes{};
#pragma GCC unroll 4
      for (int i = 0; i < kWordBytes; ++i) {
        if (start + i < channels) codes |= coder_.encode(value(first + start + i)) << 8 * i;
      }
      return codes;
    };
    if (!staging_.by_columns) {
      const Words codes = quad(0);
      for (int lane = 0; lane < lanes; ++lane) to[lane * staging_.column_pitch] = codes[lane];
      return;
    }
    if (staging_.word_channels != kWordBits) {
      store(to, layer_.input.quantizer.is_float() ? bit_cast<Words>(value(first)) : quad(0), lanes);
      return;
    }
    std::array<Words, kMostPlanePairs> planes{};
    for (int start = 0; start < channels; start += kWordBytes) {
      const Words codes = quad(start);
#pragma GCC unroll 4
      for (int plane = 0; plane < kMostPlanePairs; ++plane) {
        if (plane < staging_.planes) planes[plane] |= (codes >> plane & kLowBits) << start / 4;
      }
    }
#pragma GCC unroll 4
    for (int plane = 0; plane < kMostPlanePairs; ++plane) {
      if (plane < staging_.planes) store(to + plane * staging_.plane_pitch, planes[plane], lanes);
    }
  }

  // Lanes are channels. A row is taken in the longest stretches that have no gap.
  void stage_channels_last(int64_t start, Word* to) const {
    const int64_t size = layer_.columns.input * layer_.all_channels();
    const bool gapless = layer_.channels == staging_.words * staging_.word_channels;
    const int64_t length = gapless ? size : layer_.channels;
    const int64_t words = length / layer_.channels * staging_.words;
    for (int64_t done = 0; done < size; done += length, to += words) {
      if (staging_.word_channels == kWordBits) {
        stage_planes(start + done, length, to);
      } else {
        stage_elements(start + done, length, reinterpret_cast<uint8_t*>(to));
      }
    }
  }

  void stage_elements(int64_t start, int64_t length, uint8_t* to) const {
    if (layer_.input.form == Form::kCodes) {
      // Bits beyond a code's own are ignored, as they are in planes.
      const auto mask = static_cast<uint8_t>(layer_.input.quantizer.top_code());
      for_each_vector<uint8_t>(0, length, [&](int64_t i, int lanes) {
        store(to + i, load<uint8_t>(arrays_.input + start + i, lanes) & mask, lanes);
      });
      return;
    }
    for_each_vector<float>(0, length, [&](int64_t i, int lanes) {
      const Reals x = load<float>(floats() + start + i, lanes);
      if (layer_.input.quantizer.is_float()) {
        store(reinterpret_cast<float*>(to) + i, x, lanes);
      } else {
        store_codes(to + i, coder_.encode(x), lanes);
      }
    });
  }

  void stage_planes(int64_t start, int64_t length, Word* to) const {
    constexpr int64_t kPiece = 1024;
    alignas(kVectorBytes) std::array<uint8_t, kPiece + kWordBits> piece;
    for (int64_t done = 0; done < length; done += kPiece) {
      const int64_t count = std::min(kPiece, length - done);
      const uint8_t* codes = piece.data();
      if (layer_.input.form == Form::kCodes && count % kWordBits == 0) {
        codes = arrays_.input + start + done;
      } else {
        stage_elements(start + done, count, piece.data());
        std::memset(&piece[count], 0, kWordBits);
      }
      for (int64_t i = 0; i < count; i += kWordBits, ++to) {
        split_into_planes(codes + i, staging_.planes,
                          [&](int plane, Word word) { to[plane * staging_.plane_pitch] = word; });
      }
    }
  }

  void add_up_codes(Word* row) const {
    const int64_t columns = layer_.columns.padded();
    const auto add_bytes = [](Words sums, const Word* from, int lanes) {
      return ByteProduct::add(sums, load<Word>(from, lanes), splat(kLowBits));
    };
    for (int64_t group = 0; group < layer_.groups; ++group) {
      const Word* codes = row + group * staging_.words * staging_.word_pitch;
      Word* totals = row + staging_.plane_pitch + group * columns;
      const bool by_columns = staging_.by_columns;
      for (int64_t x = 0; x < columns; x += by_columns ? kWidth : 1) {
        Words sums{};
        for (int64_t word = 0; word < staging_.words; word += by_columns ? 1 : kWidth) {
          sums = add_bytes(sums, codes + x * staging_.column_pitch + word * staging_.word_pitch,
                           lanes_left(by_columns ? columns - x : staging_.words - word));
        }
        if (by_columns) {
          store(totals + x, sums, lanes_left(columns - x));
        } else {
          totals[x] = fold_lanes(sums, [](Words a, Words b) { return a + b; });
        }
      }
    }
  }

  // Copies, which no store to the staged words can alias.
  Layer layer_;
  Arrays arrays_;
  Staging staging_;
  Coder coder_;
};

}  // namespace mxops::packed
