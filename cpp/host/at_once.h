// Runs a node's kernel on the calling thread, without MXNet's graph and engine.
#pragma once

#include "host/plan.h"

namespace mxops {

// The inputs must be ready. Gives the output, or null if the call is not plain or is refused. MXNet
// then has to make it.
NDArrayHandle call_at_once(const Frontend& frontend, const std::string& key,
                           const std::vector<NDArrayHandle>& inputs);

}  // namespace mxops
