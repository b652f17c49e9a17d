// What the host patch asks of the bridge. The two are built with different C++ library ABIs, so
// only plain data crosses here.
#pragma once

#include <mxnet/c_api.h>

namespace mxops {

struct NodeTraits {
  bool ours = false;
  bool compiled = false;     // On the CPU it runs a kernel and never enters Python.
  bool keeps_shape = false;  // The output has the shape of the inputs.
};

struct Hooks {
  // For the callbacks of a graph node.
  NodeTraits (*traits)(const MXCallbackList* node);
  // For the callbacks of an operator that was created from a node.
  bool (*is_compiled)(const MXCallbackList* instance);
  // The arrays are in the order in which the engine lists them.
  void (*run)(const MXCallbackList* instance, bool backward, const NDArrayHandle* inputs,
              const NDArrayHandle* outputs, const int* requests);
};

}  // namespace mxops
