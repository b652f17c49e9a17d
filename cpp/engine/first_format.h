// Reads weights in the layout of packed format 1, which docs/formats.md defines.
#pragma once

#include "engine/program.h"

namespace mxops::engine {

struct FirstLayout {
  int64_t filters;
  int64_t groups;
  int64_t taps;
  int64_t channels;  // Of a filter.
  int bits;
};

// Those from `32 * index` on, with the filling.
std::array<uint8_t, 32> read_codes(const FirstLayout& layout, const uint8_t* stored, int64_t filter,
                                   int64_t index);

// As a program's numbers hold them.
void append_weights(const FirstLayout& layout, const uint8_t* stored,
                    std::vector<uint8_t>& numbers);

}  // namespace mxops::engine
