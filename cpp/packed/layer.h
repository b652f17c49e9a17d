// A packed layer: a 2-D convolution of codes, and what is folded in around it. Dense layers and 1-D
// convolutions are special cases. docs/packed.md defines the arithmetic and the stored layout.
#pragma once

#include "kernels/parallel.h"
#include "simd/math.h"

namespace mxops::packed {

// 32 bits of a filter or a window: 32 channels of a bit plane, 4 codes, or a float.
using Word = uint32_t;
using Words = Vec<Word>;
using Reals = Vec<float>;

constexpr int kWidth = kLanes<Word>;
constexpr int kWordBits = 32;
constexpr int kWordBytes = 4;
constexpr Word kLowBits = 0x01010101;
constexpr int kFloatBits = 32;
constexpr int kLineBytes = 64;

// A code of so many bits stands for the integer level `multiplier * code + offset`.
struct Coding {
  int bits = kFloatBits;
  int multiplier = 1;
  int offset = 0;

  [[nodiscard]] bool is_float() const { return bits == kFloatBits; }
  [[nodiscard]] bool is_odd() const { return multiplier == 2; }
  [[nodiscard]] int top_code() const { return is_float() ? 0 : (1 << bits) - 1; }
  [[nodiscard]] int largest_level() const {
    return std::max(-offset, multiplier * top_code() + offset);
  }
};

// A level stands for `level * step / gain`.
struct Quantizer : Coding {
  float gain = 1;
  float step = 1;
};

// Between floats and codes. The operations are those of the quantizers that were trained with, so
// that the same value takes the same level.
class Coder {
 public:
  explicit Coder(const Quantizer& quantizer)
      : gain_(splat(quantizer.gain)),
        step_(splat(quantizer.step)),
        low_(splat(static_cast<float>(quantizer.offset))),
        high_(splat(static_cast<float>(quantizer.offset + quantizer.top_code()))),
        lowest_(bit_cast<Words>(low_ + kShift)),
        mask_(splat<Word>(quantizer.top_code())),
        is_odd_(quantizer.is_odd()),
        has_gain_(quantizer.gain != 1),
        has_step_(quantizer.step != 1) {}

  // NaN takes the lowest code.
  [[nodiscard]] Words encode(Reals x) const {
    x = has_step_ ? x * gain_ / step_ : x * gain_;
    if (is_odd_) return x >= 0 ? mask_ : Words{};
    x = x > low_ ? x : low_;
    x = x < high_ ? x : high_;
    return bit_cast<Words>(x + kShift) - lowest_;
  }

  [[nodiscard]] Reals decode(Words codes) const {
    const auto steps = convert<Reals>(bit_cast<Vec<int32_t>>(codes & mask_));
    const Reals values = ((is_odd_ ? steps + steps : steps) + low_) * step_;
    return has_gain_ ? values / gain_ : values;
  }

 private:
  // Adding this rounds, and leaves the level in the low bits.
  static constexpr float kShift = 1.5F * kFirstWithoutFraction<float>;

  Reals gain_, step_, low_, high_;
  Words lowest_, mask_;
  bool is_odd_, has_gain_, has_step_;
};

// How windows slide along one axis.
struct Axis {
  int64_t input = 1;
  int64_t output = 1;
  int64_t kernel = 1;
  int64_t stride = 1;
  int64_t dilation = 1;
  int64_t pad = 0;

  [[nodiscard]] int64_t padded() const { return input + 2 * pad; }
  [[nodiscard]] int64_t source(int64_t window, int64_t tap) const {
    return window * stride + tap * dilation - pad;
  }
  [[nodiscard]] bool is_padding(int64_t window, int64_t tap) const {
    return static_cast<uint64_t>(source(window, tap)) >= static_cast<uint64_t>(input);
  }
  [[nodiscard]] bool touches_padding(int64_t window) const {
    return source(window, 0) < 0 || source(window, kernel - 1) >= input;
  }
};

enum class Form : uint8_t { kChannelsFirst, kChannelsLast, kCodes, kAbsent };

// Floats in either layout, or a byte for each code with the channels last.
struct Activations {
  Form form = Form::kAbsent;
  Quantizer quantizer;

  [[nodiscard]] int64_t element_bytes() const { return form == Form::kCodes ? 1 : sizeof(float); }
};

struct Layer {
  int64_t groups = 1;
  int64_t channels = 1;  // In a group.
  int64_t filters = 1;   // In a group.
  Axis rows;
  Axis columns;
  Coding weights;
  Activations input;
  Activations residual;
  Activations output;
  int padding_level = 0;
  float low = 0;
  float high = 0;
  bool is_depthwise = false;  // It then counts as one group, though each filter has one channel.

  [[nodiscard]] int64_t taps() const { return rows.kernel * columns.kernel; }
  [[nodiscard]] int64_t stored_channels() const {
    return weights.is_float() ? channels : divide_up(channels, kWordBytes) * kWordBytes;
  }
  [[nodiscard]] int64_t all_channels() const { return groups * channels; }
  [[nodiscard]] int64_t all_filters() const { return groups * filters; }
  [[nodiscard]] int64_t input_pixels() const { return rows.input * columns.input; }
  [[nodiscard]] int64_t output_pixels() const { return rows.output * columns.output; }
};

// The arrays of some images of a batch.
struct Arrays {
  int64_t images = 0;
  const uint8_t* input = nullptr;
  const Word* weights = nullptr;
  const float* affine = nullptr;  // A factor for each filter, then a term.
  const uint8_t* residual = nullptr;
  uint8_t* output = nullptr;
  Word* staged = nullptr;
};

inline int lanes_left(int64_t count) { return static_cast<int>(std::min<int64_t>(count, kWidth)); }

}  // namespace mxops::packed
