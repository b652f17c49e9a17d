#include "host/at_once.h"

#include <algorithm>

#include "host/answers.h"
#include "host/instance.h"
#include "host/profiling.h"

namespace mxops {
namespace {

constexpr int kCpu = 1;  // MXNet's type of device.

using Array = std::unique_ptr<void, decltype(&MXNDArrayFree)>;

bool is_plain(NDArrayHandle array) {
  int device = 0;
  int number = 0;
  int storage = -1;
  check_call(MXNDArrayGetContext(array, &device, &number));
  check_call(MXNDArrayGetStorageType(array, &storage));
  return device == kCpu && number == 0 && storage == kDense;
}

Spec spec_of(NDArrayHandle array) {
  Spec spec{true, {}};
  int rank = 0;
  const int* extents = nullptr;
  check_call(MXNDArrayGetShapeEx(array, &rank, &extents));
  spec.shape.assign(extents, extents + std::max(rank, 0));
  check_call(MXNDArrayGetDType(array, &spec.dtype));
  return spec;
}

Array new_array(const Spec& spec) {
  const std::vector<uint32_t> shape(spec.shape.begin(), spec.shape.end());
  NDArrayHandle array = nullptr;
  check_call(MXNDArrayCreateEx(shape.data(), shape.size(), kCpu, 0, 0, spec.dtype, &array));
  return {array, MXNDArrayFree};
}

NDArrayHandle run(const Frontend& frontend, const std::string& key,
                  const std::vector<NDArrayHandle>& inputs) {
  std::vector<Spec> specs(inputs.size());
  std::transform(inputs.begin(), inputs.end(), specs.begin(), spec_of);
  const auto contract = find_contract(frontend, key);
  const auto plan = find_plan(frontend, *contract, specs, true);
  Instance instance(&frontend, contract, plan);
  const Layout& result = plan->layouts[instance.output_slot()];
  if (!plan->compiled || result.size == 0) return nullptr;
  Array output = new_array({true, result.shape, result.dtype});
  Slots slots{};
  std::copy(inputs.begin(), inputs.end(), slots.begin() + kFirstInputSlot);
  slots[instance.output_slot()] = output.get();
  const ProfiledSpan span("", contract->op_type);
  instance.run(false, slots, &kRequestWrite);
  return output.release();
}

}  // namespace

NDArrayHandle call_at_once(const Frontend& frontend, const std::string& key,
                           const std::vector<NDArrayHandle>& inputs) {
  bool is_recording = false;
  check_call(MXAutogradIsRecording(&is_recording));
  if (is_recording || !std::all_of(inputs.begin(), inputs.end(), is_plain)) return nullptr;
  try {
    return run(frontend, key, inputs);
  } catch (const dmlc::Error&) {
    return nullptr;
  }
}

}  // namespace mxops
