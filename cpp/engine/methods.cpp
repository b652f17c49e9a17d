#include "engine/methods.h"

#include <optional>

namespace mxops::engine {
namespace {

constexpr int kLargestByte = 128;
constexpr int kLargestShort = 32767;
// Four codes are added up before Winograd's products, and must fit a byte.
constexpr int kWinogradTop = 63;

// Weights come from the outer cache once for each group of images.
constexpr double kCyclesPerWeightByte = 0.2;
constexpr double kCyclesPerResult = 3;
constexpr double kWinograd2CyclesPerResult = 12;
constexpr double kWinograd4CyclesPerResult = 20;

// For a word of one pixel's window and one vector of filters.
double cycles_on_most(Product product, const Abilities& able) {
  switch (product) {
    case Product::kWidened:
      return 2.25;
    case Product::kBits:
      if (able.counts_bits) return 2;
      return able.has_dot ? 4 : 6;
    case Product::kTiles:
      return 1.5;
    case Product::kQuads:
    case Product::kLanes:
      return able.has_dot ? 0.5 : 1.5;
    case Product::kPairs:  // Its weights are many, and come from further away.
      return able.has_dot ? 0.65 : 1.2;
    default:
      return 0.5;
  }
}

double cycles_of(Product product) {
  const Abilities able = abilities();
  const bool waits = able.is_halved && product != Product::kBits;
  return cycles_on_most(product, able) + (waits ? 0.5 : 0);
}

class Candidates {
 public:
  Candidates(const Program& program, const Extents& extents, size_t index, int64_t images)
      : step_(program.steps[index]),
        data_(program.tensors[step_.tensor]),
        filters_(step_, data_),
        input_(extents.of_tensors[step_.tensor]),
        output_(extents.of_sources[index]),
        images_(images) {}

  [[nodiscard]] Method direct() const {
    if (data_.kind == Kind::kFloats) {
      return costed({filters_.is_depthwise() ? Product::kFloatLanes : Product::kFloat}, 1);
    }
    if (filters_.is_depthwise()) return costed({Product::kLanes, 0, kLargestByte}, 1);
    const int limit = limit_for(data_.top);
    if (abilities().has_pairs && (limit == kLargestByte || step_.weights.largest() <= limit)) {
      return costed({Product::kQuads, 0, limit}, 4);
    }
    return costed({Product::kWidened, 0, kLargestByte}, 4);
  }

  [[nodiscard]] std::optional<Method> tiles() const {
    if (data_.kind == Kind::kFloats || filters_.is_depthwise() || !has_tiles()) return {};
    return costed({Product::kTiles, 0, kLargestByte}, kLineBytes);
  }

  [[nodiscard]] std::optional<Method> bits() const {
    const Weights& weights = step_.weights;
    const bool are_signs = weights.bits == 1 && weights.first == -1 && weights.spacing == 2;
    const bool fills_words =
        step_.source == Source::kConvolve && filters_.channels() % kWordBits == 0;
    if (!are_signs || !fills_words || !data_.has_two_codes() || !abilities().has_pairs) return {};
    return costed({Product::kBits}, 2 * kWordBits);
  }

  [[nodiscard]] std::optional<Method> winograd2() const {
    if (!suits_winograd() || data_.top > kWinogradTop) return {};
    // Only the middle positions add up more than six weights, and seldom to so much.
    const int64_t largest = step_.weights.largest();
    const int limit = abilities().has_pairs ? limit_for(4 * data_.top) : kLargestByte;
    if (6 * largest > limit || 4 * filters_.length() * largest * data_.top > INT32_MAX) return {};
    return costed_by_tile({abilities().has_pairs ? Product::kQuads : Product::kWidened, 2, limit},
                          4);
  }

  // Only if its sums fit, which takes a while to tell.
  [[nodiscard]] std::optional<Method> winograd4() const {
    if (!suits_winograd() || 7 * 7 * step_.weights.largest() > kLargestShort) return {};
    return costed_by_tile({Product::kPairs, 4}, 2);
  }

  // Whatever the input is.
  [[nodiscard]] bool has_sums_below(int64_t limit, const Numbers& numbers) const {
    if (size_of(filters_.length(), step_.weights.largest(), data_.top) < limit) return true;
    const Bytes codes = numbers.codes(step_.weights, size_of(step_.channels, filters_.length()));
    std::vector<float> levels(filters_.length());
    for (int64_t filter = 0; filter < step_.channels; ++filter) {
      filters_.read(codes.data, filter, levels.data());
      int64_t total = 0;
      for (const float level : levels) total += std::abs(static_cast<int>(level));
      if (total * data_.top >= limit) return false;
    }
    return true;
  }

 private:
  static int limit_for(int top) {
    return abilities().has_dot ? kLargestByte : std::min(kLargestByte, kLargestShort / (2 * top));
  }

  [[nodiscard]] bool suits_winograd() const {
    const auto is_plain = [](const Window& window) {
      return window.kernel == 3 && window.stride == 1 && window.dilation == 1;
    };
    return step_.source == Source::kConvolve && step_.groups == 1 && data_.kind != Kind::kFloats &&
           is_plain(step_.windows[0]) && is_plain(step_.windows[1]);
  }

  [[nodiscard]] double vectors() const {
    const int64_t sets = step_.channels / filters_.alike();
    return static_cast<double>(sets * divide_up(filters_.alike(), abilities().lanes));
  }

  [[nodiscard]] double weight_cycles(double words, int64_t word_bytes) const {
    return words * static_cast<double>(word_bytes * abilities().lanes) * kCyclesPerWeightByte /
           static_cast<double>(images_);
  }

  // A run of 16 pixels goes on beyond the end of a row, through the border and the skipped rows.
  [[nodiscard]] double pixels_in_tiles() const {
    const auto& [rows, columns] = filters_.windows();
    const int64_t period =
        (input_[1] + columns.before + columns.after) * rows.stride / columns.stride;
    const int64_t width = std::clamp(period, output_[1], round_up(output_[1], kTilePixels));
    const int64_t together = period == output_[1] ? images_ : 1;
    return static_cast<double>(round_up(together * output_[0] * width, kTilePixels)) /
           static_cast<double>(together);
  }

  [[nodiscard]] Method costed(Method method, int per_word) const {
    const int64_t stretch = filters_.channels() * taps_together(method, filters_);
    const int64_t all = filters_.length() / stretch * divide_up(stretch, per_word);
    // A transposed layer's words that hold only zeros are left out.
    const int64_t phases = step_.channels / filters_.stored_count();
    const double used = static_cast<double>(filters_.stored_length()) /
                        static_cast<double>(filters_.length() * phases);
    const double words = static_cast<double>(all) * (per_word > stretch ? 1 : used);
    const bool on_tiles = method.product == Product::kTiles;
    const double pixels =
        on_tiles ? pixels_in_tiles() : static_cast<double>(output_[0] * output_[1]);
    method.cycles = vectors() * (pixels * (words * cycles_of(method.product) + kCyclesPerResult) +
                                 weight_cycles(words, method.bytes_per_lane()));
    return method;
  }

  [[nodiscard]] Method costed_by_tile(Method method, int per_word) const {
    const int side = method.winograd;
    const auto tiles =
        static_cast<double>(divide_up(output_[0], side) * divide_up(output_[1], side));
    const auto words =
        static_cast<double>(positions_of(side) * divide_up(data_.channels, per_word));
    const double each =
        words * cycles_of(method.product) +
        side * side * (side == 2 ? kWinograd2CyclesPerResult : kWinograd4CyclesPerResult);
    // A larger panel leaves less room in the cache for the next, and is fetched again.
    const double fetches = 1 + words * kPanelVectors * abilities().lanes * kWordBytes / kCacheBytes;
    method.cycles = vectors() * (tiles * each + fetches * weight_cycles(words, kWordBytes));
    return method;
  }

  const Step& step_;
  const Tensor& data_;
  Filters filters_;
  Axes<int64_t> input_;
  Axes<int64_t> output_;
  int64_t images_;
};

Method on_bytes(const Candidates& candidates, const Numbers& numbers, Preference preference) {
  Method best = candidates.direct();
  for (const auto& [method, preferred] :
       {std::pair{candidates.winograd2(), Preference::kWinograd2},
        std::pair{candidates.tiles(), Preference::kTiles},
        std::pair{candidates.winograd4(), Preference::kWinograd4}}) {
    if (!method) continue;
    const bool is_faster = preference == Preference::kFastest && method->cycles < best.cycles;
    if (!is_faster && preference != preferred) continue;
    if (method->winograd < 4 || candidates.has_sums_below(kLargeTileSums, numbers)) best = *method;
  }
  return best;
}

// Those that only layers read, and whose writers give whole vectors at the start of a word.
std::vector<bool> could_be_bits(const Program& program) {
  std::vector<bool> could(program.tensors.size(), true);
  for (const Step& step : program.steps) {
    if (step.source != Source::kInput && !step.is_layer()) could[step.tensor] = false;
    const bool is_aligned =
        step.channels_written() % kWordBits == 0 &&
        (!step.is_layer() || Filters(step, program.tensors[step.tensor]).alike() % kWordBits == 0);
    for (const Instruction& each : step.chain) {
      const bool fits = is_aligned && each.channel % kWordBits == 0;
      if (each.reads() || (each.writes() && !fits)) could[each.target] = false;
    }
  }
  return could;
}

}  // namespace

int64_t taps_together(const Method& method, const Filters& filters) {
  const bool is_row = filters.has_whole_rows() && method.product != Product::kBits;
  return is_row ? filters.windows()[1].kernel : 1;
}

int64_t Method::bytes_per_lane() const {
  if (product == Product::kTiles) return kLineBytes;
  return product == Product::kBits ? kPairBytes : kWordBytes;
}

const char* Method::name() const {
  constexpr std::array kNames{"direct", "direct", "Winograd4", "depthwise",
                              "bits",   "tiles",  "float",     "float"};
  return winograd == 2 ? "Winograd2" : kNames[static_cast<int>(product)];
}

std::vector<Method> choose_methods(const Program& program, const Extents& extents,
                                   const Numbers& numbers, int64_t images, Preference preference) {
  std::vector<Method> methods(program.steps.size());
  std::vector<Method> on_bits(program.steps.size());
  std::vector<bool> could = could_be_bits(program);
  std::vector<double> savings(program.tensors.size());
  for (size_t i = 0; i < methods.size(); ++i) {
    const Step& step = program.steps[i];
    if (!step.is_layer()) continue;
    const Candidates candidates(program, extents, i, images);
    methods[i] = on_bytes(candidates, numbers, preference);
    if (const auto bits = candidates.bits()) {
      on_bits[i] = *bits;
      savings[step.tensor] += methods[i].cycles - bits->cycles;
    } else {
      could[step.tensor] = false;
    }
  }
  for (size_t i = 0; i < methods.size(); ++i) {
    const Step& step = program.steps[i];
    if (!step.is_layer() || !could[step.tensor]) continue;
    const bool is_faster = preference == Preference::kFastest && savings[step.tensor] > 0;
    if (is_faster || preference == Preference::kBits) methods[i] = on_bits[i];
  }
  return methods;
}

}  // namespace mxops::engine
