// Serves MXNet's C interface for custom operators from cached answers of the Python classes.
// It holds no Python object, so MXNet may create, run and delete operators without the GIL.
#pragma once

#include "host/cached_graph.h"
#include "host/hooks.h"
#include "host/plan.h"

namespace mxops {

void connect_frontend(const Frontend& frontend);

// Text that begins the key of each node that is created from now on, and that Python reads back.
// So a node keeps the backend and the definition that it was created with.
void select_setting(const std::string& name);

// Returns MXNet's status code.
int register_op_type(const char* op_type);

// As in at_once.h. The description is the key without the setting.
NDArrayHandle call_at_once(const std::string& description,
                           const std::vector<NDArrayHandle>& inputs);

const Hooks* patch_hooks();

}  // namespace mxops
