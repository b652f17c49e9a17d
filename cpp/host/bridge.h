// Serves MXNet's C interface for custom operators from cached answers of the Python classes.
// It holds no Python object, so MXNet may create, run and delete operators without the GIL.
#pragma once

#include "host/hooks.h"
#include "host/plan.h"

namespace mxops {

void connect_frontend(const Frontend& frontend);

// Nodes that are created from now on use this backend. Those that exist keep theirs.
void select_backend(const std::string& name);

// Returns MXNet's status code.
int register_op_type(const char* op_type);

const Hooks* patch_hooks();

}  // namespace mxops
