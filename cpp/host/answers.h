// What a node's class has answered, from a cache.
#pragma once

#include "host/plan.h"

namespace mxops {

std::shared_ptr<const Contract> find_contract(const Frontend& frontend, const std::string& key);
std::shared_ptr<const Plan> find_plan(const Frontend& frontend, const Contract& contract,
                                      const std::vector<Spec>& inputs, bool on_cpu);

// Both complete what is known of the inputs and then the output. A rank or a dtype of -1 is
// unknown.
void infer_shapes(const Frontend& frontend, const Contract& contract, int count, int* ranks,
                  int** extents);
void infer_dtypes(const Frontend& frontend, const Contract& contract, int count, int* dtypes);

}  // namespace mxops
