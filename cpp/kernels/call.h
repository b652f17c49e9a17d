// All that the outside sees of a kernel library. There is one library per instruction set.
#pragma once

#include <array>
#include <cstdint>

namespace mxops {

constexpr int kMaxInputs = 2;
// A backward kernel may read the gradient, the inputs and the output.
constexpr int kMaxReads = kMaxInputs + 2;

// Arrays are dense, of one type, and not empty. The output overlaps no input, except that it
// may be an input of an elementwise kernel.
struct Call {
  std::array<const void*, kMaxReads> inputs{};
  void* output = nullptr;
  const int64_t* integers = nullptr;  // Extents and options, as each kernel defines them.
  const double* reals = nullptr;
  uint64_t seed = 0;
  int threads = 1;
  bool add = false;            // Add to the output, rather than overwrite it.
  bool exceeds_cache = false;  // The arrays together don't fit, so writes may bypass the cache.

  template <class S>
  [[nodiscard]] const S* input(int index) const {
    return static_cast<const S*>(inputs[index]);
  }
};

using Kernel = void (*)(const Call&);

}  // namespace mxops

// Null if there is none. `dtype` is NumPy's name.
extern "C" [[gnu::visibility("default")]] mxops::Kernel mxops_find_kernel(const char* name,
                                                                          const char* dtype);
