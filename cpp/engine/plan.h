// A program that is ready to run on inputs of certain shapes. Threads may share it.
#pragma once

#include <functional>

#include "engine/steps/stage.h"

namespace mxops::engine {

struct Options {
  int threads = 1;
  Preference preference = Preference::kFastest;
};

// A stage, cut into as many jobs for each thread.
struct Phase {
  size_t step = 0;
  std::unique_ptr<Stage> stage;
  std::vector<Job> jobs;
  std::vector<const Layout*> borders;  // Of the tensors that it is the first to write.
};

struct Plan {
  // Gives a step's packing for a method, from a cache or else by calling the function.
  using Packings = std::function<std::shared_ptr<const Packing>(size_t step, const Method&,
                                                                const std::function<Packing()>&)>;

  Plan(Program read, std::shared_ptr<const Numbers> stored, const std::vector<Shape>& inputs,
       const Options& options, const Packings& packings);
  Plan(const Plan&) = delete;
  Plan& operator=(const Plan&) = delete;

  Program program;
  std::shared_ptr<const Numbers> numbers;
  Extents extents;
  int64_t images;
  int64_t images_at_once;
  int threads;
  std::vector<Method> methods;
  Arena arena;
  std::vector<Phase> phases;
  int64_t slot_bytes = 0;
  int64_t cursor_bytes = 0;
  int64_t thread_bytes = 0;  // Slots, cursors, then scratch.
  bool uses_tiles = false;
};

// With `spreads_nan`, a NaN in an image makes all its outputs NaN. `seconds` is by step, or null.
void run(const Plan& plan, const void* const* inputs, void* output, bool spreads_nan,
         double* seconds);

}  // namespace mxops::engine
