#include "host/cached_graph.h"

#include <nnvm/c_api.h>

#include <algorithm>

#include "host/errors.h"

namespace mxops {
namespace {

// Handles of our own, which the engine keeps alive for as long as it needs their arrays.
class Handles {
 public:
  Handles() = default;
  Handles(const Handles&) = delete;
  Handles& operator=(const Handles&) = delete;
  ~Handles() { std::for_each(handles_.begin(), handles_.end(), MXNDArrayFree); }

  NDArrayHandle keep(NDArrayHandle handle) { return handles_.emplace_back(handle); }

 private:
  std::vector<NDArrayHandle> handles_;
};

// Under the naive engine, operators run on the user's thread, which may be recording.
class NotRecording {
 public:
  NotRecording() { MXAutogradSetIsRecording(0, &before_); }
  NotRecording(const NotRecording&) = delete;
  NotRecording& operator=(const NotRecording&) = delete;
  ~NotRecording() { MXAutogradSetIsRecording(before_, &before_); }

 private:
  int before_ = 0;
};

void push(const char* name, std::vector<NDArrayHandle> inputs, NDArrayHandle output,
          std::vector<const char*> keys = {}, std::vector<const char*> values = {}) {
  OpHandle op = nullptr;
  NNGetOpHandle(name, &op);
  int count = 1;
  NDArrayHandle* outputs = &output;
  check_call(MXImperativeInvoke(op, static_cast<int>(inputs.size()), inputs.data(), &count,
                                &outputs, static_cast<int>(keys.size()), keys.data(),
                                values.data()));
}

NDArrayHandle viewed(NDArrayHandle array, std::vector<int64_t> shape) {
  NDArrayHandle view = nullptr;
  check_call(MXNDArrayReshape64(array, static_cast<int>(shape.size()), shape.data(), false, &view));
  return view;
}

// The seed's low 52 bits, which a float64 holds exactly, on the device of `neighbour`.
NDArrayHandle seed_array(uint64_t seed, NDArrayHandle neighbour, Handles& handles) {
  constexpr int kFloat64 = 1;
  constexpr uint32_t kSize = 1;
  int device_type = 0;
  int device = 0;
  NDArrayHandle array = nullptr;
  check_call(MXNDArrayGetContext(neighbour, &device_type, &device));
  check_call(MXNDArrayCreateEx(&kSize, 1, device_type, device, 1, kFloat64, &array));
  const std::string value = std::to_string(seed % (1ULL << 52));
  push("_full", {}, handles.keep(array), {"shape", "dtype", "value"},
       {"(1,)", "float64", value.c_str()});
  return array;
}

}  // namespace

CachedGraph::~CachedGraph() {
  if (cached_op_ != nullptr) MXFreeCachedOp(cached_op_);
}

void CachedGraph::create() {
  // MXNet doesn't fuse a graph that is small enough to inline. Its fused code is inexact (NaN,
  // division, float64), and touches float16 in pairs even beyond the end of a slice.
  std::array keys{"inline_limit"};
  std::array values{"1000000000"};
  SymbolHandle symbol = nullptr;
  check_call(MXSymbolCreateFromJSON(json_.c_str(), &symbol));
  const int status = MXCreateCachedOpEx(symbol, 1, keys.data(), values.data(), &cached_op_);
  MXSymbolFree(symbol);
  check_call(status);
}

void CachedGraph::run(const Slots& slots, const std::array<bool, kSlots>& adds, uint64_t seed) {
  const NotRecording paused;
  Handles handles;
  NDArrayHandle any_array = *std::find_if(slots.begin(), slots.end(), [](auto s) { return s; });
  std::vector<NDArrayHandle> inputs;
  inputs.reserve(feeds_.size());
  for (const View& feed : feeds_) {
    inputs.push_back(feed.slot == kSeedSlot ? seed_array(seed, any_array, handles)
                                            : handles.keep(viewed(slots[feed.slot], feed.shape)));
  }

  std::vector<NDArrayHandle> values;
  {
    const std::scoped_lock lock(mutex_);
    if (cached_op_ == nullptr) create();
    int count = 0;
    NDArrayHandle* outputs = nullptr;
    check_call(MXInvokeCachedOp(cached_op_, static_cast<int>(inputs.size()), inputs.data(), &count,
                                &outputs));
    values.assign(outputs, outputs + count);
  }
  for (NDArrayHandle value : values) handles.keep(value);

  // A cached graph gives its outputs memory of its own, whatever arrays it is handed.
  for (size_t i = 0; i < results_.size(); ++i) {
    const int slot = results_[i].slot;
    if (slots[slot] == nullptr) continue;
    NDArrayHandle target = handles.keep(viewed(slots[slot], results_[i].shape));
    if (adds[slot]) {
      // On a GPU, elemwise_add touches float16 in pairs and has no int8.
      push("broadcast_add", {target, values[i]}, target);
    } else {
      push("_copyto", {values[i]}, target);
    }
  }
}

}  // namespace mxops
