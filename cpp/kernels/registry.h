// MXOPS_KERNEL(name, types) publishes the function template `name` for a list of types.
#pragma once

#include "kernels/call.h"
#include "simd/half.h"

namespace mxops {

template <class... S>
struct Types {};

using Floats = Types<Half, float, double>;
using Numbers = Types<Half, float, double, int8_t, uint8_t, int32_t, int64_t>;

template <class S>
constexpr const char* dtype_name() {
  if (std::is_same_v<S, Half>) return "float16";
  if (std::is_same_v<S, float>) return "float32";
  if (std::is_same_v<S, double>) return "float64";
  if (std::is_same_v<S, int8_t>) return "int8";
  if (std::is_same_v<S, uint8_t>) return "uint8";
  return std::is_same_v<S, int32_t> ? "int32" : "int64";
}

void publish(const char* name, const char* dtype, Kernel kernel);

template <class... S, class Instantiate>
bool publish_all(const char* name, Types<S...> /*types*/, Instantiate instantiate) noexcept {
  (publish(name, dtype_name<S>(), instantiate(S{})), ...);
  return true;
}

}  // namespace mxops

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are a template and a type
#define MXOPS_KERNEL(name, types)                \
  [[maybe_unused]] const bool name##_published = \
      publish_all(#name, types{}, [](auto s) -> Kernel { return name<decltype(s)>; })
// NOLINTEND(bugprone-macro-parentheses)
