#include "host/answers.h"

#include <algorithm>

#include "host/errors.h"
#include "host/memo.h"

namespace mxops {
namespace {

using Specs = std::vector<Spec>;

// Each thread has its own, so there is no lock to contend for or to inherit across a fork.
thread_local Memo<Specs> shape_answers, dtype_answers;
thread_local Memo<Contract> contracts;
thread_local Memo<Plan> plans;

// No two sequences of lists give the same key.
void append(std::string& key, const int* numbers, int count) {
  key += static_cast<char>(count);
  if (count > 0) key.append(reinterpret_cast<const char*>(numbers), count * sizeof(int));
}

}  // namespace

std::shared_ptr<const Contract> find_contract(const Frontend& frontend, const std::string& key) {
  return contracts.get(key, [&] {
    Contract fresh;
    fresh.key = key;
    fresh.op_type = key.c_str() + key.find('\0') + 1;
    raise_if(frontend.describe(fresh));
    return fresh;
  });
}

std::shared_ptr<const Plan> find_plan(const Frontend& frontend, const Contract& contract,
                                      const std::vector<Spec>& inputs, bool on_cpu) {
  std::string key = contract.key;
  key += static_cast<char>(on_cpu);
  for (const Spec& input : inputs) {
    append(key, &input.dtype, 1);
    append(key, input.shape.data(), static_cast<int>(input.shape.size()));
  }
  return plans.get(key, [&] {
    Plan fresh;
    raise_if(frontend.plan(contract, inputs, on_cpu, fresh));
    return fresh;
  });
}

void infer_shapes(const Frontend& frontend, const Contract& contract, int count, int* ranks,
                  int** extents) {
  int numpy_shapes = 0;
  MXIsNumpyShape(&numpy_shapes);
  std::string key = contract.key;
  key += static_cast<char>(numpy_shapes);
  for (int i = 0; i < count; ++i) append(key, extents[i], ranks[i]);
  thread_local std::shared_ptr<const Specs> answer;
  answer = shape_answers.get(key, [&] {
    Specs specs(count);
    for (int i = 0; i < count; ++i) {
      if (ranks[i] >= 0) specs[i] = {true, Shape(extents[i], extents[i] + ranks[i])};
    }
    raise_if(frontend.infer(contract, specs));
    return specs;
  });
  for (int i = 0; i < count; ++i) {
    const Spec& spec = (*answer)[i];
    ranks[i] = spec.has_rank ? static_cast<int>(spec.shape.size()) : -1;
    extents[i] = const_cast<int*>(spec.shape.data());
  }
}

void infer_dtypes(const Frontend& frontend, const Contract& contract, int count, int* dtypes) {
  std::string key = contract.key;
  append(key, dtypes, count);
  const auto answer = dtype_answers.get(key, [&] {
    Specs specs(count);
    for (int i = 0; i < count; ++i) specs[i].dtype = dtypes[i];
    raise_if(frontend.infer(contract, specs));
    return specs;
  });
  std::transform(answer->begin(), answer->end(), dtypes, [](const Spec& s) { return s.dtype; });
}

}  // namespace mxops
