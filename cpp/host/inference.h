// Completes what MXNet knows of a node's shapes or types, from cached answers of its class.
#pragma once

#include "host/plan.h"

namespace mxops {

// Adds a list to a cache's key, so that no two sequences of lists give the same key.
void append(std::string& key, const int* numbers, int count);

// Both take the inputs and then the output. A rank or a dtype of -1 is unknown.
void infer_shapes(const Frontend& frontend, const Contract& contract, int count, int* ranks,
                  int** extents);
void infer_dtypes(const Frontend& frontend, const Contract& contract, int count, int* dtypes);

}  // namespace mxops
