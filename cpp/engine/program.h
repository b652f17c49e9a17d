// A program as its text states it, before any size is known. docs/formats.md defines the text.
#pragma once

#include <string_view>

#include "engine/basics.h"

namespace mxops::engine {

constexpr int kFloatBits = 32;

// Floats among the numbers. There is one for each channel, or fewer, which then repeat.
struct Constant {
  int64_t offset = 0;
  int64_t count = 0;
};

// Codes that stand for the levels `first + spacing * code`, or else floats.
struct Weights {
  int64_t offset = 0;
  int bits = kFloatBits;
  int first = 0;
  int spacing = 1;

  [[nodiscard]] bool are_floats() const { return bits == kFloatBits; }
  [[nodiscard]] int last() const { return first + spacing * ((1 << bits) - 1); }
  [[nodiscard]] int largest() const { return std::max(std::abs(first), std::abs(last())); }
};

enum class Kind : uint8_t { kFloats, kCodes, kSigns };

// A code stands for the level `code - zero`. Signs are the codes 0 and 2, with a zero of 1.
struct Tensor {
  Kind kind = Kind::kFloats;
  int64_t channels = 0;
  int top = 0;
  Constant zero;
  int border = 0;  // The level that a convolution sees beyond the edges.

  [[nodiscard]] bool has_two_codes() const { return kind == Kind::kSigns || top == 1; }
};

struct Window {
  int64_t kernel = 1;  // In a pooling, 0 is the whole axis.
  int64_t stride = 1;
  int64_t dilation = 1;
  int64_t before = 0;
  int64_t after = 0;

  // Where it begins in the input, for that place of the output.
  [[nodiscard]] int64_t start(int64_t place) const { return place * stride - before; }
  [[nodiscard]] int64_t reach() const { return (kernel - 1) * dilation + 1; }
};

// For the rows, then for the columns.
template <class T>
using Axes = std::array<T, 2>;

enum class Operation : uint8_t {
  kScale,
  kDivide,
  kClip,
  kLeak,
  kRound,
  kSign,
  kSigmoid,
  kTanh,
  kLookUp,
  kKeep,
  kRecall,
  kAddKept,
  kMultiplyKept,
  kAdd,
  kMultiply,
  kStore,
  kEncode,
};

struct Instruction {
  Operation operation = Operation::kRound;
  int target = 0;       // A tensor, or a slot for what is kept.
  int64_t channel = 0;  // Where in the tensor a store begins.
  std::array<Constant, 2> constants;

  [[nodiscard]] bool writes() const { return operation >= Operation::kStore; }
  [[nodiscard]] bool reads() const { return operation >= Operation::kAdd && !writes(); }
};

enum class Source : uint8_t {
  kInput,
  kPick,
  kFlatten,
  kMaximum,
  kAverage,
  kConvolve,
  kTranspose,
  kRows,
  kOutput,
};

// How an input or the output is laid out: floats with the channels first or last, or else bytes.
enum class Form : uint8_t { kPlanes, kPixels, kBytes };
enum class Margin : uint8_t { kConstant, kEdge, kReflect };

// A source of values, and the instructions that each of them goes through.
struct Step {
  Source source = Source::kInput;
  int tensor = 0;        // What it reads. For an input, which one.
  int64_t channels = 0;  // That the source gives.
  int64_t groups = 1;    // For rows, how many the table has.
  Axes<Window> windows;
  // Each pixel of the source becomes so many, which take its channels in equal parts.
  Axes<int64_t> spread{1, 1};
  Weights weights;
  Constant list;  // The channels that it picks, or the scales of the rows.
  Constant fill;
  Form form = Form::kPlanes;
  Margin margin = Margin::kConstant;
  int mask = 0;       // For the bytes of an input.
  bool flag = false;  // A maximum's windows may overhang. An average counts the padding.
  std::vector<Instruction> chain;

  [[nodiscard]] int64_t phases() const { return spread[0] * spread[1]; }
  [[nodiscard]] int64_t channels_written() const { return channels / phases(); }
  [[nodiscard]] bool is_layer() const {
    return source == Source::kConvolve || source == Source::kTranspose;
  }
};

struct Program {
  std::vector<Tensor> tensors;
  std::vector<Step> steps;  // The last one is the output.
  int slots = 0;
};

// Refuses a text in which a step could read what none has written.
Program read_program(std::string_view text);

}  // namespace mxops::engine
