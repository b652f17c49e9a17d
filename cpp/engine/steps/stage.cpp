#include "engine/steps/stage.h"

#include <cmath>

namespace mxops::engine {
namespace {

// A flat chain goes round its channels 16 times, and a vector reads on beyond that.
int64_t padded_length(const Step& step) { return step.channels + kOverRead; }

}  // namespace

Stage::Stage(const Setting& setting)
    : extent_(setting.source_extent), channels_(setting.step.channels) {
  const Step& step = setting.step;
  constants_.emplace_back(padded_length(step));
  chain_.is_flat = step.phases() == 1 && step.channels < kMostLanes;
  for (const Instruction& instruction : step.chain) {
    const Action& action = actions_.emplace_back(action_of(instruction, setting));
    if (instruction.reads() || instruction.writes()) {
      chain_.is_flat &= action.place.pixel == bytes_of(action.place.storage, step.channels);
    }
  }
  for (size_t i = 0; i < actions_.size(); ++i) {
    for (size_t k = 0; k < i && step.chain[i].writes(); ++k) {
      chain_.overwrites |=
          step.chain[k].reads() && actions_[k].place.offset == actions_[i].place.offset;
    }
  }
  chain_.begin = actions_.data();
  chain_.end = actions_.data() + actions_.size();
  chain_.channels = step.channels_written();
  chain_.spread = step.spread;
  chain_.extent = setting.result_extent;
  size_.rows = extent_[0];
  const int64_t vectors = extent_[0] * extent_[1] * divide_up(channels_, abilities().lanes);
  size_.cycles = static_cast<double>(vectors) * static_cast<double>(2 + 2 * actions_.size());
}

Action Stage::action_of(const Instruction& instruction, const Setting& setting) {
  Action action;
  action.operation = instruction.operation;
  const bool is_kept =
      instruction.operation >= Operation::kKeep && instruction.operation < Operation::kAdd;
  action.slot = is_kept ? instruction.target + 1 : 0;
  // Each is long enough to be pointed into, also if the instruction has no use for it.
  const auto constant = [&](Constant stored) {
    const int64_t count = std::max(stored.count, padded_length(setting.step));
    if (stored.count == 0) return constants_[0].data();
    const std::vector<float> values = setting.numbers.floats(stored, count);
    return constants_.emplace_back(values.begin(), values.end()).data();
  };
  action.first = constant(instruction.constants[0]);
  action.second = constant(instruction.constants[1]);
  action.last_index = instruction.constants[0].count - 1;
  if (!instruction.reads() && !instruction.writes()) return action;

  const Layout& layout = setting.layouts[instruction.target];
  action.has_place = true;
  action.place = layout.place;
  action.place.offset += bytes_of(layout.place.storage, instruction.channel);
  if (layout.extent[0] != setting.result_extent[0]) action.place.row = 0;
  if (layout.extent[1] != setting.result_extent[1]) action.place.pixel = 0;
  if (layout.place.storage != Storage::kFloats) add_levels(instruction, setting, action);
  return action;
}

void Stage::add_levels(const Instruction& instruction, const Setting& setting, Action& action) {
  const Tensor& tensor = setting.program.tensors[instruction.target];
  const int32_t* zeros = &setting.layouts[instruction.target].zero[instruction.channel];
  const int64_t count = padded_length(setting.step);
  Aligned<int32_t>& zero = zeros_.emplace_back(count);
  Aligned<float>& limit = constants_.emplace_back(count);
  for (int64_t i = 0; i < count; ++i) {
    zero[i] = zeros[i % setting.step.channels_written()];
    limit[i] = static_cast<float>(tensor.top - zero[i]);
    // A tie between two levels goes to the even one, which is 0.
    if (tensor.top == 1) limit[i] = zero[i] == 0 ? std::nextafter(0.5F, 1.0F) : -0.5F;
    if (tensor.kind == Kind::kSigns) limit[i] = 0;
  }
  action.zero = zero.data();
  action.limit = limit.data();
  action.upper_code = tensor.has_two_codes() ? tensor.top : 0;
}

}  // namespace mxops::engine
