// Lays out a program's tensors in one block of memory. Those that don't live together share it.
#pragma once

#include "engine/methods.h"
#include "engine/numbers.h"

namespace mxops::engine {

// Pixels have all their channels together, and images a border for the layers that read them.
struct Layout {
  Place place;
  Axes<int64_t> extent{};
  Axes<int64_t> before{};
  Axes<int64_t> after{};
  Range life;                   // In steps.
  std::vector<int32_t> zero;    // For each channel, and on for as far as a vector reads.
  std::vector<uint8_t> border;  // A whole row of it, if there is one.

  // Other tensors have been in its place since the last call. This does a part of the rows.
  void fill_border(const Workspace& space, int64_t images, int64_t part, int64_t parts) const;
};

struct Arena {
  std::vector<Layout> layouts;
  int64_t bytes = 0;
};

// For each step, whether the next one is a max pooling that takes its rows as they are made.
std::vector<bool> find_bands(const Program& program);

// How many images of a batch go through the steps together.
int64_t images_at_once(const Program& program, const Extents& extents, int64_t images, int threads);

Arena lay_out(const Program& program, const Extents& extents, const std::vector<Method>& methods,
              int64_t images, const Numbers& numbers);

}  // namespace mxops::engine
