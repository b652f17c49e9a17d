// The sizes of a program's images, from those of its inputs.
#pragma once

#include "engine/program.h"

namespace mxops::engine {

struct Shape {
  int64_t images = 0;
  int64_t channels = 0;
  Axes<int64_t> extent{};
};

struct Extents {
  std::vector<Axes<int64_t>> of_tensors;  // Zeros for one that is never written.
  std::vector<Axes<int64_t>> of_sources;  // By step, before it is spread.
  std::vector<Axes<int64_t>> of_results;  // After.
};

// Refuses inputs that don't fit the program.
Extents find_extents(const Program& program, const std::vector<Shape>& inputs);

}  // namespace mxops::engine
