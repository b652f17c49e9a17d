#include "engine/filters.h"

namespace mxops::engine {
namespace {

int64_t divide_down(int64_t a, int64_t b) { return a >= 0 ? a / b : -divide_up(-a, b); }

// Output `stride * q + phase` takes input `q + (phase + before - tap * dilation) / stride`.
Window plain_window(const Window& transposed) {
  const int64_t before = divide_down(transposed.reach() - 1 - transposed.before, transposed.stride);
  const int64_t last = divide_down(transposed.stride - 1 + transposed.before, transposed.stride);
  return {before + last + 1, 1, 1, before, 0};
}

}  // namespace

Filters::Filters(const Step& step, const Tensor& data)
    : step_(step), channels_(data.channels / step.groups), windows_(step.windows) {
  if (step.source != Source::kTranspose) return;
  for (Window& window : windows_) window = plain_window(window);
  size_of(windows_[0].kernel, windows_[1].kernel);
}

void Filters::read(const uint8_t* codes, int64_t filter, float* levels) const {
  int64_t first = filter % stored_count() * stored_length();
  if (step_.source == Source::kConvolve) {
    decode(step_.weights, codes, {first, first + length()}, levels);
    return;
  }
  std::fill_n(levels, length(), 0.0F);
  const int64_t phase = filter / stored_count();
  const Axes<int64_t> phases{phase / step_.spread[1], phase % step_.spread[1]};
  // Negative where the tap belongs to another phase.
  const auto plain_tap = [&](int axis, int64_t tap) {
    const Window& window = step_.windows[axis];
    const int64_t distance = phases[axis] + window.before - tap * window.dilation;
    return distance % window.stride == 0 ? distance / window.stride + windows_[axis].before : -1;
  };
  for (int64_t y = 0; y < step_.windows[0].kernel; ++y) {
    for (int64_t x = 0; x < step_.windows[1].kernel; ++x, first += channels_) {
      if (plain_tap(0, y) < 0 || plain_tap(1, x) < 0) continue;
      const int64_t tap = plain_tap(0, y) * windows_[1].kernel + plain_tap(1, x);
      decode(step_.weights, codes, {first, first + channels_}, levels + tap * channels_);
    }
  }
}

}  // namespace mxops::engine
