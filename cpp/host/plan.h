// What Python's operator classes tell the bridge, as plain data.
#pragma once

#include <string>
#include <vector>

#include "kernels/call.h"

namespace mxops {

using Shape = std::vector<int>;  // -1 is an unknown extent.

// The arrays of a node are numbered as MXNet numbers backward dependencies: the output's gradient,
// the inputs, the output. Each input's gradient follows.
constexpr int kGradientSlot = 0;
constexpr int kFirstInputSlot = 1;
constexpr int kSlots = 2 + 2 * kMaxInputs;

// An operator with its parameters, before any shape is known.
struct Contract {
  std::string key;  // The backend, op_type, and each name and value, with a NUL after each.
  std::vector<std::string> arguments;
  std::vector<int> dependencies;  // The slots that backward reads.
  bool compiled = false;
  bool keeps_shape = false;
  bool draws_noise = false;
};

struct Launch {
  Kernel kernel = nullptr;
  std::vector<int> reads;  // Slots.
  std::vector<int64_t> integers;
  std::vector<double> reals;
  bool elementwise = false;  // It may write over an input.
};

// A contract applied to one shape and type.
struct Plan {
  Shape input_shape;
  int dtype = -1;
  int64_t item_bytes = 0, input_size = 0, output_size = 0;
  std::vector<Launch> launches;  // Forward, then one per input's gradient. Empty if Python runs it.
};

// The questions that go to Python. Each takes the GIL, and returns an error's text or nothing.
struct Frontend {
  std::string (*describe)(Contract& contract);
  std::string (*infer_shape)(const Contract&, const std::vector<Shape>& inputs, Shape& input,
                             Shape& output);
  std::string (*check_types)(const Contract&, const std::vector<int>& dtypes);
  std::string (*check_storage)(const Contract&, int storage_type);
  std::string (*plan)(const Contract&, bool on_cpu, Plan& plan);
  // The arrays are borrowed. A slot that is not needed is null.
  std::string (*compute)(const Contract&, const Plan&, bool backward, void* const* slots,
                         const int* requests, uint64_t seed);
};

}  // namespace mxops
