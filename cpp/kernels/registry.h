// MXOPS_KERNEL(name, types, parameters...) { body } defines a kernel for a list of types.
//
// In the body, S is the type and `call` the Call. A launch gives the parameters by name. Each is an
// integer, a real, `Integers`, or a class that is constructed from `Integers`.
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

struct Integers {
  const int64_t* data;
  int64_t size;

  [[nodiscard]] const int64_t* begin() const { return data; }
  [[nodiscard]] const int64_t* end() const { return data + size; }
  int64_t operator[](int64_t index) const { return data[index]; }
};

template <class T>
constexpr char argument_kind() {
  if (std::is_floating_point_v<T>) return 'r';
  return std::is_integral_v<T> || std::is_enum_v<T> ? 'i' : 'l';
}

// A number takes one word. A list takes its length, then its items.
template <class T>
T take_argument(const int64_t*& words) {
  const int64_t word = *words++;
  if constexpr (argument_kind<T>() == 'r') {
    return static_cast<T>(bit_cast<double>(word));
  } else if constexpr (argument_kind<T>() == 'i') {
    return static_cast<T>(word);
  } else {
    words += word;
    return T(Integers{words - word, word});
  }
}

template <auto Function, class... Parameter>
Kernel describe_kernel(const char* declaration,
                       void (* /*function*/)(const Call&, Parameter...)) noexcept {
  static constexpr std::array kKinds{argument_kind<std::decay_t<Parameter>>()..., '\0'};
  // Braces evaluate a constructor's arguments from left to right, as no call of a function does.
  struct Invocation {
    explicit Invocation(const Call& call, Parameter... arguments) { Function(call, arguments...); }
  };
  const auto run = [](const Call& call) {
    const int64_t* words = call.arguments;
    const Invocation invoked{call, take_argument<std::decay_t<Parameter>>(words)...};
  };
  return {run, declaration, kKinds.data()};
}

void publish(const char* name, const char* dtype, Kernel kernel);

template <class... S, class Instantiate>
bool publish_all(const char* name, Types<S...> /*types*/, Instantiate instantiate) noexcept {
  (publish(name, dtype_name<S>(), instantiate(S{})), ...);
  return true;
}

}  // namespace mxops

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are a template, a type and declarations
#define MXOPS_KERNEL(name, types, ...)                                                    \
  template <class S>                                                                      \
  void name(const Call& call, __VA_ARGS__);                                               \
  [[maybe_unused]] const bool name##_published = publish_all(#name, types{}, [](auto s) { \
    return describe_kernel<name<decltype(s)>>(#__VA_ARGS__, name<decltype(s)>);           \
  });                                                                                     \
  template <class S>                                                                      \
  void name(const Call& call, __VA_ARGS__)
// NOLINTEND(bugprone-macro-parentheses)
