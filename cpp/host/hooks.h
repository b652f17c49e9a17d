// What the host patch asks of the bridge. The two are built with different C++ library ABIs, so
// only plain data crosses here.
#pragma once

#include <mxnet/c_api.h>

namespace mxops {

struct NodeTraits {
  bool ours = false;
  bool compiled = false;  // On the CPU it runs a kernel and never enters Python.
};

struct Hooks {
  // For the callbacks of a graph node.
  NodeTraits (*traits)(const MXCallbackList* node);
  // Completes the shapes of the inputs and the output, in that order. A rank of -1 is unknown.
  // The extents that it points to last until this thread's next call.
  void (*infer_shapes)(const MXCallbackList* node, int count, int* ranks, int** extents);
  // For the callbacks of an operator that was created from a node.
  bool (*is_compiled)(const MXCallbackList* instance);
  // The arrays are in the order in which the engine lists them.
  void (*run)(const MXCallbackList* instance, bool backward, const NDArrayHandle* inputs,
              const NDArrayHandle* outputs, const int* requests);
  void (*follow_profiler)(bool (*is_running)());
};

}  // namespace mxops
