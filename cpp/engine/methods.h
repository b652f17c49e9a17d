// Chooses how each layer multiplies. All methods give the same sums.
#pragma once

#include "engine/extents.h"
#include "engine/filters.h"
#include "engine/vector/kernels.h"

namespace mxops::engine {

// Any but the first is used wherever it can be, whatever it costs.
enum class Preference : uint8_t { kFastest, kDirect, kWinograd2, kWinograd4, kBits, kTiles };

struct Method {
  Product product = Product::kQuads;
  int winograd = 0;   // The side of a tile of results, if it has any.
  int limit = 0;      // A larger weight is split into several of at most this size.
  double cycles = 0;  // Roughly, for one image.

  [[nodiscard]] int64_t bytes_per_lane() const;  // Of a word's weights.
  [[nodiscard]] const char* name() const;
};

// How many taps of a window the method reads as one stretch of values.
int64_t taps_together(const Method& method, const Filters& filters);

// By step. The layers that read a tensor either all take bits, or none does.
std::vector<Method> choose_methods(const Program& program, const Extents& extents,
                                   const Numbers& numbers, int64_t images, Preference preference);

}  // namespace mxops::engine
