// A layer's filters, as those of a plain convolution.
#pragma once

#include "engine/numbers.h"

namespace mxops::engine {

// A transposed convolution has a set of filters for each phase of its stride, full of zeros.
class Filters {
 public:
  Filters(const Step& step, const Tensor& data);

  [[nodiscard]] const Axes<Window>& windows() const { return windows_; }
  [[nodiscard]] int64_t taps() const { return windows_[0].kernel * windows_[1].kernel; }
  // These are of one filter.
  [[nodiscard]] int64_t channels() const { return channels_; }
  [[nodiscard]] int64_t length() const { return size_of(taps(), channels_); }
  [[nodiscard]] int64_t stored_length() const {
    return size_of(step_.windows[0].kernel, step_.windows[1].kernel, channels_);
  }
  [[nodiscard]] int64_t stored_count() const {
    return step_.source == Source::kTranspose ? step_.channels_written() : step_.channels;
  }

  [[nodiscard]] bool is_depthwise() const {
    return step_.groups > 1 && channels_ == 1 && stored_count() == step_.groups;
  }
  // Whether the taps of a row of the window lie side by side in the input.
  [[nodiscard]] bool has_whole_rows() const {
    return step_.groups == 1 && windows_[1].dilation == 1;
  }
  // How many neighbours read the same channels or, if depthwise, each the next one.
  [[nodiscard]] int64_t alike() const {
    if (step_.groups == 1) return step_.channels;
    return is_depthwise() ? stored_count() : stored_count() / step_.groups;
  }
  [[nodiscard]] int64_t first_channel(int64_t filter) const {
    return filter % stored_count() / (stored_count() / step_.groups) * channels_;
  }

  // By row, column and channel.
  void read(const uint8_t* codes, int64_t filter, float* levels) const;

 private:
  const Step& step_;
  int64_t channels_;
  Axes<Window> windows_;
};

}  // namespace mxops::engine
