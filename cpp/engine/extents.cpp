#include "engine/extents.h"

namespace mxops::engine {
namespace {

constexpr int64_t kLargestExtent = (int64_t{1} << 31) - 1;

std::string spell(const Axes<int64_t>& extent) {
  return std::to_string(extent[0]) + "x" + std::to_string(extent[1]);
}

int64_t slide(const Step& step, const Window& window, int64_t extent) {
  if (step.source == Source::kTranspose) {
    return size_of(extent - 1, window.stride) + window.reach() - window.before - window.after;
  }
  if (window.kernel == 0) return 1;
  const int64_t room = extent + window.before + window.after - window.reach();
  if (room < 0) {
    refuse("an extent of " + std::to_string(extent) + " is too small for a window of " +
           std::to_string(window.reach()));
  }
  const bool overhangs = step.source == Source::kMaximum && step.flag;
  const int64_t count = 1 + (overhangs ? divide_up(room, window.stride) : room / window.stride);
  if (step.source == Source::kMaximum || step.source == Source::kAverage) {
    require(window.before < window.kernel && (count - 1) * window.stride < extent + window.before,
            "a window of a pooling would lie wholly in its padding");
  }
  require(step.margin != Margin::kReflect || std::max(window.before, window.after) < extent,
          "an image is too small for the margin that reflects it");
  return count;
}

Axes<int64_t> extent_of_input(const Step& step, const std::vector<Shape>& inputs) {
  require(step.tensor < static_cast<int>(inputs.size()), "the program lacks an input");
  const Shape& input = inputs[step.tensor];
  if (input.channels != step.channels) {
    refuse("input " + std::to_string(step.tensor) + " must have " + std::to_string(step.channels) +
           " channels, got " + std::to_string(input.channels));
  }
  require(input.images == inputs[0].images, "the inputs must have one batch size");
  return input.extent;
}

Axes<int64_t> extent_of_window(const Step& step, const Tensor& data, const Axes<int64_t>& extent) {
  if (step.source != Source::kFlatten) {
    return {slide(step, step.windows[0], extent[0]), slide(step, step.windows[1], extent[1])};
  }
  if (size_of(data.channels, extent[0], extent[1]) != step.channels) {
    refuse(std::to_string(data.channels) + " channels of " + spell(extent) +
           " don't flatten to the " + std::to_string(step.channels) + " values of this model");
  }
  return {1, 1};
}

void meet_tensors(const Step& step, const Axes<int64_t>& result, Extents& extents) {
  for (const Instruction& each : step.chain) {
    if (!each.writes() && !each.reads()) continue;
    Axes<int64_t>& extent = extents.of_tensors[each.target];
    if (extent[0] == 0) extent = result;
    for (const int axis : {0, 1}) {
      if (extent[axis] != result[axis] && (each.writes() || extent[axis] != 1)) {
        refuse("at this size, an image of " + spell(result) + " would meet one of " +
               spell(extent));
      }
    }
  }
}

}  // namespace

Extents find_extents(const Program& program, const std::vector<Shape>& inputs) {
  Extents extents{std::vector<Axes<int64_t>>(program.tensors.size()), {}, {}};
  for (const Step& step : program.steps) {
    Axes<int64_t> source =
        step.source == Source::kInput
            ? extent_of_input(step, inputs)
            : extent_of_window(step, program.tensors[step.tensor], extents.of_tensors[step.tensor]);
    Axes<int64_t> result = source;
    for (const int axis : {0, 1}) {
      require(source[axis] > 0, "at this size, an image would be empty");
      if (step.source == Source::kTranspose) {
        source[axis] = divide_up(result[axis], step.spread[axis]);
      } else {
        result[axis] = size_of(source[axis], step.spread[axis]);
      }
      require(result[axis] <= kLargestExtent, "an array would be too large");
    }
    size_of(source[0], source[1], step.channels);
    meet_tensors(step, result, extents);
    extents.of_sources.push_back(source);
    extents.of_results.push_back(result);
  }
  return extents;
}

}  // namespace mxops::engine
