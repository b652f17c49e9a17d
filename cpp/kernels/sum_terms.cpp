// Finishes the gradient of a broadcast input, from the terms that broadcast.h left in scratch.
#include "kernels/reduce.h"
#include "kernels/registry.h"

namespace mxops {
namespace {

MXOPS_KERNEL(sum_terms, Floats, const Grouping& grouping, int64_t start) {
  const auto* terms = static_cast<const Compute<S>*>(call.scratch) + start;
  const Output<S> output(call, 1);
  for_each_slice(grouping, call.threads, [=](const auto& slice) {
    put_groups(slice, output, fold<double>(slice, SumOf<S>{}, kItself, terms));
  });
}

}  // namespace
}  // namespace mxops
