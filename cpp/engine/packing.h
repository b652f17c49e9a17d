// A layer's weights, in the order in which a method multiplies them. They fit any size of image.
#pragma once

#include "engine/filters.h"
#include "engine/methods.h"

namespace mxops::engine {

// Where a word lies, from the corner of the window. Winograd's positions count as columns.
struct WordPlace {
  int64_t row;
  int64_t column;
  int64_t byte;
};

struct PackedPanel {
  Range filters;
  int vectors;
  Range words;
  Range bytes;
  int64_t start;
};

struct Packing {
  Memory weights;
  std::vector<WordPlace> words;
  Aligned<int32_t> starts;
  std::vector<PackedPanel> panels;  // For Winograd, one for each position of the same filters.
  // By tap and filter. Bits have no level 0, so what a border of that level adds is made up for.
  std::vector<int32_t> tap_sums;
};

// `zero` is the input's zero point, for each channel.
Packing pack(const Step& step, const Tensor& data, const std::vector<int32_t>& zero,
             const Method& method, const Numbers& numbers);

}  // namespace mxops::engine
