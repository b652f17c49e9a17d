// A reference to a lambda, whatever its type.
#pragma once

namespace mxops {

// Code that takes one is compiled once, and not once for each kernel and dtype. The lambda is
// compiled once too, with all that it calls inlined. It must outlive the Callback.
template <class... Argument>
class Callback {
 public:
  template <class F>
  Callback(const F& f) : lambda_(&f), call_(&call<F>) {}  // NOLINT(misc-explicit-constructor)

  void operator()(Argument... arguments) const { call_(lambda_, arguments...); }

 private:
  // The copy is private, so what it captured by value can stay in registers.
  template <class F>
  [[gnu::flatten, gnu::noinline]] static void call(const void* lambda, Argument... arguments) {
    const F f = *static_cast<const F*>(lambda);
    f(arguments...);
  }

  const void* lambda_;
  void (*call_)(const void*, Argument...);
};

}  // namespace mxops
