// All that the outside sees of a kernel library. There is one library per instruction set.
#pragma once

#include <array>
#include <cstdint>

namespace mxops {

constexpr int kMaxInputs = 16;  // MAX_INPUTS in mxops/_core/operator.py.
// A backward kernel may read the gradient, the inputs and the output.
constexpr int kMaxReads = kMaxInputs + 2;
constexpr int kScratchAlignment = 64;

struct Target {
  void* data = nullptr;  // Null for a gradient that nobody wants. A call has at least one other.
  bool add = false;      // Add to it, rather than overwrite it.
};

// The arrays are those that the launch names, in its order. They are dense and not empty. An
// output overlaps no input, except that it may be an input of an elementwise kernel.
struct Call {
  std::array<const void*, kMaxReads> inputs{};
  std::array<Target, kMaxInputs> outputs{};
  const int64_t* arguments = nullptr;  // As registry.h unpacks them.
  void* scratch = nullptr;             // As much as the launch asked for, holding anything.
  uint64_t seed = 0;
  int threads = 1;
  bool exceeds_cache = false;  // The arrays together don't fit, so writes may bypass the cache.

  template <class S>
  [[nodiscard]] const S* input(int index) const {
    return static_cast<const S*>(inputs[index]);
  }

  template <class S>
  [[nodiscard]] S* output(int index) const {
    return static_cast<S*>(outputs[index].data);
  }
};

struct Kernel {
  void (*run)(const Call&);
  const char* declaration;  // The source text of its parameters.
  const char* kinds;        // For each of them: 'i' an integer, 'r' a real, 'l' a list of integers.
};

}  // namespace mxops

// Null if there is none. `dtype` is NumPy's name.
extern "C" [[gnu::visibility("default")]] const mxops::Kernel* mxops_find_kernel(const char* name,
                                                                                 const char* dtype);
