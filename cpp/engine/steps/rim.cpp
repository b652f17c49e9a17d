#include "engine/steps/rim.h"

#include <cstring>
#include <numeric>

namespace mxops::engine {
namespace {

constexpr int64_t kSidePixels = 6;
// With fewer, putting the sums in their places costs more than is saved.
constexpr int64_t kLeastWords = 64;

// Some pixels that have one place on an axis.
struct Side {
  int axis;
  int64_t place;
  int64_t first_pixel;
  int64_t stride;
};

// Clockwise, so that each has one corner.
std::array<Side, 4> sides_of(Axes<int64_t> extent) {
  const auto [rows, columns] = extent;
  return {Side{0, 0, 0, 1}, Side{1, columns - 1, columns - 1, columns},
          Side{0, rows - 1, rows * columns - 1, -1}, Side{1, 0, (rows - 1) * columns, -columns}};
}

bool is_outside(const WordPlace& word, const Side& side, const Window& window,
                const Layout& input) {
  const auto index = [&](int64_t byte) {
    const int64_t tap = side.axis == 0 ? word.row : word.column + byte / input.place.pixel;
    return window.start(side.place) + tap;
  };
  return index(word.byte + kWordBytes - 1) < 0 || index(word.byte) >= input.extent[side.axis];
}

// A kernel needs some word, so the first one stays if no other does.
template <class Counts>
std::vector<Range> runs_of(int64_t words, const Counts& counts) {
  std::vector<Range> runs;
  for (int64_t word = 0; word < words; ++word) {
    if (!counts(word)) continue;
    if (runs.empty() || runs.back().end < word) runs.push_back({word, word});
    ++runs.back().end;
  }
  if (runs.empty()) runs.push_back({0, 1});
  runs.emplace_back();
  return runs;
}

}  // namespace

std::optional<Rim> Rim::of(const Layout& input, const Axes<Window>& windows, Axes<int64_t> output,
                           const Packing& packing, const std::vector<Panel>& panels) {
  const auto is_zero = [](uint8_t code) { return code == 0; };
  if (input.place.storage != Storage::kBytes || packing.panels[0].words.size() < kLeastWords ||
      std::min(output[0], output[1]) <= kSidePixels || output[0] * output[1] > kChunkPixels ||
      !std::all_of(input.border.begin(), input.border.end(), is_zero)) {
    return {};
  }
  Rim rim;
  rim.pixels_ = output[0] * output[1];
  std::vector<int64_t> rest(rim.pixels_);
  std::iota(rest.begin(), rest.end(), 0);
  for (const Side& side : sides_of(output)) {
    const auto counts = [&](const WordPlace& word) {
      return !is_outside(word, side, windows[side.axis], input);
    };
    if (std::all_of(packing.words.begin(), packing.words.end(), counts)) continue;
    Group& group = rim.groups_.emplace_back();
    for (int64_t i = 0; i < kSidePixels; ++i) {
      group.pixels.push_back(side.first_pixel + i * side.stride);
      rest.erase(std::find(rest.begin(), rest.end(), group.pixels.back()));
    }
    group.panels = panels;
    for (size_t i = 0; i < panels.size(); ++i) {
      const Range words = packing.panels[i].words;
      group.runs.push_back(runs_of(
          words.size(), [&](int64_t word) { return counts(packing.words[words.begin + word]); }));
      group.panels[i].runs = group.runs.back().data();
    }
  }
  if (rim.groups_.empty()) return {};
  rim.groups_.push_back({rest, panels, {}});
  return rim;
}

void Rim::multiply_image(int64_t panel, const uint8_t* const* corners, uint8_t* sums,
                         Ahead& ahead) const {
  const int64_t pitch = int64_t{kPanelVectors} * abilities().lanes * kWordBytes;
  uint8_t* unsorted = sums + pixels_ * pitch;
  for (const Group& group : groups_) {
    const auto count = static_cast<int64_t>(group.pixels.size());
    std::array<const uint8_t*, kChunkPixels> chosen;
    for (int64_t i = 0; i < count; ++i) chosen[i] = corners[group.pixels[i]];
    multiply(group.panels[panel], chosen.data(), count, {unsorted, pitch}, ahead);
    for (int64_t i = 0; i < count; ++i)
      std::memcpy(sums + group.pixels[i] * pitch, unsorted + i * pitch, pitch);
  }
}

}  // namespace mxops::engine
