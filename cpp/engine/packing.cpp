#include "engine/packing.h"

#include <cstring>
#include <numeric>

namespace mxops::engine {
namespace {

// Some filters, one after the other. Each is made of stretches that lie in one piece in the input.
struct Matrix {
  const float* levels;
  int64_t pitch;
  Range filters;
  std::vector<WordPlace> stretches;
  int64_t stretch;
};

// Winograd's G along one axis, with its rows scaled to whole numbers. The joins undo that.
template <int Side>
std::array<float, Side + 2> spread_weights(float a, float b, float c) {
  if constexpr (Side == 2) {
    return {2 * a, a + b + c, a - b + c, 2 * c};
  } else {
    return {6 * a, -a - b - c, b - a - c, a + 2 * b + 4 * c, a - 2 * b + 4 * c, 6 * c};
  }
}

class Packer {
 public:
  Packer(const Step& step, const Tensor& data, const std::vector<int32_t>& zero,
         const Method& method)
      : step_(step), data_(data), zero_(zero), method_(method), filters_(step, data) {}

  Packing pack(const Numbers& numbers) {
    const int64_t count = size_of(filters_.stored_count(), filters_.stored_length());
    const Bytes codes = numbers.codes(step_.weights, count);
    if (method_.product == Product::kBits && data_.kind == Kind::kSigns && data_.border == 0) {
      packing_.tap_sums.resize(size_of(filters_.taps(), step_.channels));
    }
    const int64_t most = std::min(filters_.alike(), kPanelVectors * lanes_);
    std::vector<float> levels(size_of(most, filters_.length()));
    for (int64_t first = 0; first < step_.channels;) {
      const Range range{first, std::min(first + most, round_up(first + 1, filters_.alike()))};
      for (int64_t i = 0; i < range.size(); ++i) {
        filters_.read(codes.data, first + i, &levels[i * filters_.length()]);
      }
      if (method_.winograd == 2) {
        add_positions<2>(levels.data(), range);
      } else if (method_.winograd == 4) {
        add_positions<4>(levels.data(), range);
      } else {
        add_window(levels.data(), range);
      }
      first = range.end;
    }
    packing_.weights = Memory(static_cast<int64_t>(bytes_.size()));
    std::copy(bytes_.begin(), bytes_.end(), packing_.weights.data());
    return std::move(packing_);
  }

 private:
  [[nodiscard]] Storage storage() const {
    if (data_.kind == Kind::kFloats) return Storage::kFloats;
    return method_.product == Product::kBits ? Storage::kBits : Storage::kBytes;
  }

  // What the zero points add to a filter's sum.
  [[nodiscard]] int64_t sum_at_zero(const float* filter, int64_t index) const {
    if (!has_zeros_) return 0;
    const int32_t* zero = &zero_[filters_.first_channel(index)];
    int64_t sum = 0;
    for (int64_t tap = 0; tap < filters_.taps(); ++tap) {
      for (int64_t c = 0; c < filters_.channels(); ++c)
        sum += static_cast<int64_t>(*filter++) * zero[c];
    }
    return sum;
  }

  // Which lane of which vector sums a filter.
  [[nodiscard]] int64_t lane_of(int64_t filter) const {
    if (method_.product != Product::kLanes) return filter;
    return filter % kPanelVectors * lanes_ + filter / kPanelVectors;
  }

  void add_window(const float* levels, Range range) {
    const auto& [rows, columns] = filters_.windows();
    const int64_t taps = taps_together(method_, filters_);
    Matrix matrix{levels, filters_.length(), range, {}, taps * filters_.channels()};
    const int64_t channel = filters_.first_channel(range.begin);
    const int64_t byte = method_.product == Product::kBits
                             ? channel / filters_.channels() * bytes_in_pairs(filters_.channels())
                             : bytes_of(storage(), channel);
    for (int64_t y = 0; y < rows.kernel; ++y) {
      for (int64_t x = 0; x < columns.kernel; x += taps) {
        matrix.stretches.push_back({y * rows.dilation, x * columns.dilation, byte});
      }
    }
    int32_t* start = add_panel(matrix);
    for (int64_t i = 0; i < range.size(); ++i) {
      const float* filter = levels + i * matrix.pitch;
      int64_t sum = -sum_at_zero(filter, range.begin + i);
      if (method_.product == Product::kBits) sum += data_.top * start_of_bits(filter);
      start[lane_of(i)] = static_cast<int32_t>(sum);
      for (int64_t tap = 0; !packing_.tap_sums.empty() && tap < filters_.taps(); ++tap) {
        const float* first = filter + tap * filters_.channels();
        packing_.tap_sums[tap * step_.channels + range.begin + i] =
            static_cast<int32_t>(std::accumulate(first, first + filters_.channels(), 0.0));
      }
    }
  }

  // Those of 32 channels from `first` on, or zeros beyond the `count` that there are.
  static uint32_t bits_of(const float* levels, int64_t first, int64_t count) {
    uint32_t bits = 0;
    for (int64_t i = first; i < std::min(first + kWordBits, count); ++i)
      bits |= static_cast<uint32_t>(levels[i] > 0) << (i - first);
    return bits;
  }

  // A sum of bits is the number of positive weights, less the bits that differ from theirs. With
  // the W of vector/bits.h, the weights give two for each pair that has a positive one.
  [[nodiscard]] int64_t start_of_bits(const float* filter) const {
    int64_t sum = 0;
    for (int64_t tap = 0; tap < filters_.taps(); ++tap, filter += filters_.channels()) {
      for (int64_t i = 0; i < filters_.channels(); i += 2 * kWordBits) {
        const uint32_t first = bits_of(filter, i, filters_.channels());
        const uint32_t second = bits_of(filter, i + kWordBits, filters_.channels());
        sum += int64_t{2} * __builtin_popcount(first | second);
      }
    }
    return sum;
  }

  template <int Side>
  void add_positions(const float* levels, Range range) {
    constexpr int64_t kReach = Side + 2;
    constexpr int64_t kPositions = positions_of(Side);
    const int64_t channels = data_.channels;
    const int64_t pitch = kPositions * channels;
    std::vector<float> spread(range.size() * pitch);
    for (int64_t i = 0; i < range.size(); ++i) {
      for (int64_t channel = 0; channel < channels; ++channel) {
        const float* taps = levels + i * filters_.length() + channel;
        const auto row = [&](int64_t y) {
          const float* first = taps + 3 * y * channels;
          return spread_weights<Side>(first[0], first[channels], first[2 * channels]);
        };
        const std::array rows{row(0), row(1), row(2)};
        for (int64_t x = 0; x < kReach; ++x) {
          const auto column = spread_weights<Side>(rows[0][x], rows[1][x], rows[2][x]);
          for (int64_t y = 0; y < kReach; ++y)
            spread[i * pitch + (kReach * y + x) * channels + channel] = column[y];
        }
      }
    }
    for (int64_t position = 0; position < kPositions; ++position) {
      int32_t* start =
          add_panel({&spread[position * channels], pitch, range, {{0, position, 0}}, channels});
      for (int64_t i = 0; i < range.size(); ++i) {
        int64_t excess = Side == 2 ? sum_of_lifts(&spread[i * pitch], position) : 0;
        if (position == sum_position(Side)) {  // It goes into all results.
          excess +=
              (Side == 2 ? 4 : 36) * sum_at_zero(levels + i * filters_.length(), range.begin + i);
        }
        start[i] = static_cast<int32_t>(-excess);
      }
    }
  }

  // What the lifted bytes of small tiles add to a filter's sum. Only a row's middle positions have
  // starting sums, so they share those of the outer ones.
  [[nodiscard]] int64_t sum_of_lifts(const float* filter, int64_t position) const {
    const auto half = [&](int64_t index) {
      if (index == sum_position(2)) return int64_t{0};
      const float* first = filter + index * data_.channels;
      return static_cast<int64_t>(std::accumulate(first, first + data_.channels, 0.0)) * data_.top;
    };
    if (position % 4 == 1) return 2 * half(position) + half(position - 1) + half(position + 2);
    if (position % 4 == 2) return 2 * half(position) + half(position - 2) - half(position + 1);
    return 0;
  }

  // Gives its starting sums, which are 0.
  int32_t* add_panel(const Matrix& matrix) {
    const bool has_all = method_.product == Product::kLanes;
    const int64_t vectors = has_all ? kPanelVectors : divide_up(matrix.filters.size(), lanes_);
    const auto words = [this] { return static_cast<int64_t>(packing_.words.size()); };
    const auto bytes = [this] { return static_cast<int64_t>(bytes_.size()); };
    PackedPanel panel{matrix.filters,
                      static_cast<int>(vectors),
                      {words(), 0},
                      {bytes(), 0},
                      static_cast<int64_t>(packing_.starts.size())};
    word_bytes_ = vectors * lanes_ * method_.bytes_per_lane();
    const int64_t per_word = values_per_word();
    for (size_t i = 0; i < matrix.stretches.size(); ++i) {
      for (int64_t done = 0; done < matrix.stretch; done += per_word) {
        WordPlace place = matrix.stretches[i];
        place.byte += method_.product == Product::kPairs ? 2 * done : bytes_of(storage(), done);
        add_word(matrix, matrix.levels + i * matrix.stretch + done,
                 std::min(per_word, matrix.stretch - done), place);
      }
    }
    if (words() == panel.words.begin) new_word(matrix.stretches[0]);  // Kernels need one.
    panel.words.end = words();
    panel.bytes.end = bytes();
    packing_.panels.push_back(panel);
    packing_.starts.resize(panel.start + vectors * lanes_);
    return &packing_.starts[panel.start];
  }

  [[nodiscard]] int64_t values_per_word() const {
    if (method_.product == Product::kTiles) return kLineBytes;
    if (method_.product == Product::kBits) return 2 * kWordBits;
    if (method_.product == Product::kPairs) return 2;
    return storage() == Storage::kFloats ? 1 : kWordBytes;
  }

  uint8_t* new_word(const WordPlace& place) {
    packing_.words.push_back(place);
    bytes_.resize(bytes_.size() + word_bytes_);
    return &bytes_[bytes_.size() - word_bytes_];
  }

  void add_word(const Matrix& matrix, const float* first, int64_t count, const WordPlace& place) {
    if (method_.product == Product::kPairs) {
      auto* pairs = reinterpret_cast<int16_t*>(new_word(place));
      for (int64_t i = 0; i < matrix.filters.size(); ++i) {
        std::copy_n(first + i * matrix.pitch, count, pairs + 2 * i);
      }
      return;
    }
    if (storage() == Storage::kBytes) {
      add_bytes(matrix, first, count, place);
      return;
    }
    auto* lanes = reinterpret_cast<uint32_t*>(new_word(place));
    for (int64_t i = 0; i < matrix.filters.size(); ++i, first += matrix.pitch) {
      if (storage() == Storage::kFloats) {
        std::memcpy(&lanes[i], first, kWordBytes);
      } else {  // Each vector of filters has two of weights.
        uint32_t* lane = lanes + i + i / lanes_ * lanes_;
        lane[0] = bits_of(first, 0, count);
        lane[lanes_] = lane[0] ^ bits_of(first, kWordBits, count);
      }
    }
  }

  // As many words as it takes for no weight to exceed the limit, which is none for zeros.
  void add_bytes(const Matrix& matrix, const float* first, int64_t count, const WordPlace& place) {
    rest_.assign(word_bytes_, 0);
    for (int64_t i = 0; i < matrix.filters.size(); ++i, first += matrix.pitch) {
      // A tile has a row for each four bytes of the word.
      const int64_t lane = lane_of(i);
      int16_t* to =
          &rest_[lane * kWordBytes + (method_.product == Product::kLanes ? i % kPanelVectors : 0)];
      if (method_.product == Product::kTiles)
        to += lane / lanes_ * (kLineBytes - kWordBytes) * lanes_;
      for (int64_t j = 0; j < count; ++j) {
        to[j / kWordBytes * kLineBytes + j % kWordBytes] = static_cast<int16_t>(first[j]);
      }
    }
    const int least = -method_.limit;
    const int most = std::min(method_.limit, INT8_MAX);
    while (std::any_of(rest_.begin(), rest_.end(), [](int16_t level) { return level != 0; })) {
      std::transform(rest_.begin(), rest_.end(), new_word(place), [least, most](int16_t& level) {
        const int part = std::clamp<int>(level, least, most);
        level = static_cast<int16_t>(level - part);
        return static_cast<uint8_t>(part);
      });
    }
  }

  const Step& step_;
  const Tensor& data_;
  const std::vector<int32_t>& zero_;
  const Method& method_;
  Filters filters_;
  int64_t lanes_ = abilities().lanes;
  bool has_zeros_ = std::any_of(zero_.begin(), zero_.end(), [](int32_t code) { return code != 0; });
  Packing packing_;
  std::vector<uint8_t> bytes_;
  int64_t word_bytes_ = 0;
  std::vector<int16_t> rest_;
};

}  // namespace

Packing pack(const Step& step, const Tensor& data, const std::vector<int32_t>& zero,
             const Method& method, const Numbers& numbers) {
  return Packer(step, data, zero, method).pack(numbers);
}

}  // namespace mxops::engine
