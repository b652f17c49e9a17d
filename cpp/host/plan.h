// What Python's operator classes tell the bridge, as plain data.
#pragma once

#include <mxnet/c_api.h>

#include <memory>
#include <string>
#include <vector>

#include "kernels/call.h"

namespace mxops {

using Shape = std::vector<int>;  // -1 is an unknown extent.

// MXNet's OpReqType.
constexpr int kRequestNothing = 0;
constexpr int kRequestWrite = 1;
constexpr int kRequestAdd = 3;

constexpr int kDense = 0;  // MXNet's type of storage.

// What is known of an array.
struct Spec {
  bool has_rank = false;
  Shape shape;
  int dtype = -1;
};

// The arrays of a node are numbered as MXNet numbers backward dependencies: the output's gradient,
// the inputs, the output. Each input's gradient follows.
constexpr int kGradientSlot = 0;
constexpr int kFirstInputSlot = 1;
constexpr int kSlots = 2 + 2 * kMaxInputs;
constexpr int kSeedSlot = -1;  // No array of the node: one float64 that the bridge makes.
using Slots = std::array<NDArrayHandle, kSlots>;

// An operator with its parameters, before any shape is known.
struct Contract {
  std::string key;  // The setting, op_type, and each name and value, with a NUL after each.
  std::string op_type;
  std::vector<std::string> arguments;
  std::vector<int> dependencies;  // The slots that backward reads.
  bool compiled = false;
  bool draws_noise = false;
  bool observes = false;
};

struct Launch {
  void (*kernel)(const Call&) = nullptr;
  std::vector<int> reads, writes;  // Slots.
  std::vector<int64_t> arguments;
  int64_t scratch_bytes = 0;
  bool elementwise = false;  // It may write over an input.
};

// A slot's array, seen with another shape of the same size.
struct View {
  int slot = 0;
  std::vector<int64_t> shape;
};

class CachedGraph;

// Forward or backward. It has launches, a graph, or a reason why it can't run.
struct Pass {
  std::vector<Launch> launches;
  std::shared_ptr<CachedGraph> graph;
  std::string refusal;
};

struct Layout {
  int dtype = -1;
  Shape shape;
  int64_t size = 0, bytes = 0;
};

// A contract applied to the inputs' shapes and types, on the CPU or on a GPU.
struct Plan {
  std::vector<Layout> layouts;  // By slot.
  bool compiled = false;
  Pass forward, backward;
};

// The questions that go to Python. Each takes the GIL, and returns an error's text or nothing.
struct Frontend {
  std::string (*describe)(Contract& contract);
  // Completes the specs, which are those of the inputs and then the output's.
  std::string (*infer)(const Contract&, std::vector<Spec>& specs);
  std::string (*check_storage)(const Contract&, int storage_type);
  std::string (*plan)(const Contract&, const std::vector<Spec>& inputs, bool on_cpu, Plan& plan);
  // The array is borrowed.
  std::string (*observe)(const Contract&, bool backward, NDArrayHandle array);
};

}  // namespace mxops
