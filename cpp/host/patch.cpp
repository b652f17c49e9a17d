// The host patch, and the only code that touches MXNet's C++ ABI. docs/host-patch.md explains it.
//
// The wheels were built by GCC 4.8, whose std::function passes values differently from today's.
// So a registry entry that holds a plain function keeps its std::function and gets a new function,
// and the one entry that is replaced whole takes nothing but a reference.
#include <mxnet/ndarray.h>
#include <mxnet/op_attr_types.h>
#include <nnvm/op.h>

#include <array>
#include <future>
#include <mutex>
#include <utility>

#include "host/hooks.h"
#include "kernels/call.h"

namespace mxnet::op::custom {

// A Custom node's parameters, and its operator's state. No header declares it. dmlc::any checks
// the type by its name, so it has to be in MXNet's namespace.
struct CustomParam {  // NOLINT(misc-use-internal-linkage)
  std::string op_type;
  size_t inputs, outputs, auxiliary_states;
  std::vector<int> dependencies;
  std::shared_ptr<MXCallbackList> callbacks;
};

}  // namespace mxnet::op::custom

namespace mxnet {

// What MXNet does around fork(): it joins all its threads, and starts new ones.
void pthread_atfork_prepare();
void pthread_atfork_parent();

}  // namespace mxnet

// A private method, which does nothing unless the memory is in a blocked layout.
void reorder_to_plain(void* chunk) asm("_ZN5mxnet7NDArray5Chunk15Reorder2DefaultEv");

// Profiler::Get. No header declares the class.
void* get_profiler(void* owner) asm("_ZN5mxnet8profiler8Profiler3GetEPSt10shared_ptrIS1_E");

namespace mxops {
namespace {

using mxnet::op::custom::CustomParam;
using Arrays = std::vector<mxnet::NDArray>;
using Requests = std::vector<mxnet::OpReqType>;
using Compute = void (*)(const mxnet::OpStatePtr&, const mxnet::OpContext&, const Arrays&,
                         const Requests&, const Arrays&);
using Stateless = void (*)(const nnvm::NodeAttrs&, const mxnet::OpContext&, const Arrays&,
                           const Requests&, const Arrays&);
using InferShape = bool (*)(const nnvm::NodeAttrs&, mxnet::ShapeVector*, mxnet::ShapeVector*);

const Hooks* hooks = nullptr;
bool kernels_are_synchronous = false;
Compute stock_forward = nullptr;
Compute stock_backward = nullptr;
Compute stock_function_backward = nullptr;
Stateless stock_deconvolution_backward = nullptr;
Stateless stock_pooling = nullptr;
InferShape stock_infer_shape = nullptr;

// NDArray's inline methods depend on the build's flags, so arrays go through the C interface.
NDArrayHandle handle(const mxnet::NDArray& array) { return const_cast<mxnet::NDArray*>(&array); }

// Shares the memory of an operator's inputs until the operator completes.
class KeptInputs {
 public:
  KeptInputs(const Arrays& inputs, mxnet::engine::CallbackOnComplete complete)
      : copies_(inputs.size()), complete_(complete) {
    for (size_t i = 0; i < inputs.size(); ++i) MXShallowCopyNDArray(handle(inputs[i]), &copies_[i]);
  }
  KeptInputs(const KeptInputs&) = delete;
  KeptInputs& operator=(const KeptInputs&) = delete;
  ~KeptInputs() {
    for (NDArrayHandle copy : copies_) MXNDArrayFree(copy);
  }

  static void release(mxnet::Engine* /*engine*/, void* self, const dmlc::Error* error) {
    const auto complete = static_cast<KeptInputs*>(self)->complete_;
    delete static_cast<KeptInputs*>(self);
    complete(error);
  }

 private:
  std::vector<NDArrayHandle> copies_;
  mxnet::engine::CallbackOnComplete complete_;
};

// An NDArray begins with the pointer to its chunk of memory.
void make_plain(const mxnet::NDArray& array) {
  reorder_to_plain(*static_cast<void**>(handle(array)));
}

// MXNet makes inputs plain, but not an output that is added to or written in place.
void make_plain(const Arrays& outputs, const Requests& requests) {
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (requests[i] == mxnet::kAddTo || requests[i] == mxnet::kWriteInplace) make_plain(outputs[i]);
  }
}

// For an operator that goes through the queue of MXNet's Custom threads.
template <const Compute* Stock>
void compute_queued(const mxnet::OpStatePtr& state, const mxnet::OpContext& context,
                    const Arrays& inputs, const Requests& requests, const Arrays& outputs) {
  make_plain(outputs, requests);
  auto kept = std::make_unique<KeptInputs>(inputs, context.async_on_complete);
  mxnet::OpContext keeping = context;
  keeping.async_on_complete = mxnet::Engine::Get()->CreateCallback(KeptInputs::release, kept.get());
  (*Stock)(state, keeping, inputs, requests, outputs);
  std::ignore = kept.release();  // Now the callback's.
}

// The stock function takes the address of the weights' gradient before it has one. That of a
// parameter is allocated early, but not that of computed weights, such as quantized ones.
void deconvolution_backward(const nnvm::NodeAttrs& node, const mxnet::OpContext& context,
                            const Arrays& inputs, const Requests& requests, const Arrays& outputs) {
  constexpr size_t kWeights = 1;
  if (requests[kWeights] != mxnet::kNullOp) {
    void* address = nullptr;
    make_plain(outputs[kWeights]);  // Or asking for the address would wait for this very operator.
    MXNDArrayGetData(handle(outputs[kWeights]), &address);
  }
  stock_deconvolution_backward(node, context, inputs, requests, outputs);
}

// The stock function notes the places of the maxima only in training mode, though its backward pass
// reads them in any mode. `need_grad` is false throughout a hybridized block, so it is no guide.
void pooling(const nnvm::NodeAttrs& node, const mxnet::OpContext& context, const Arrays& inputs,
             const Requests& requests, const Arrays& outputs) {
  constexpr size_t kPlaces = 1;
  mxnet::OpContext noting = context;
  if (requests.size() > kPlaces && requests[kPlaces] != mxnet::kNullOp) noting.is_train = true;
  stock_pooling(node, noting, inputs, requests, outputs);
}

bool profiler_is_running() {
  struct Profiler {
    void* virtual_table;
    std::recursive_mutex mutex;
    volatile int state;
  };
  static const auto* profiler = static_cast<const Profiler*>(get_profiler(nullptr));
  return profiler->state != 0;
}

template <bool Backward, const Compute* Stock>
void compute(const mxnet::OpStatePtr& state, const mxnet::OpContext& context, const Arrays& inputs,
             const Requests& requests, const Arrays& outputs) {
  const MXCallbackList* callbacks = state.get_state<CustomParam>().callbacks.get();
  if (!hooks->is_compiled(callbacks)) {
    compute_queued<Stock>(state, context, inputs, requests, outputs);
    return;
  }
  make_plain(outputs, requests);
  std::array<NDArrayHandle, kMaxReads> read{};
  std::array<NDArrayHandle, kMaxInputs> written{};
  std::transform(inputs.begin(), inputs.end(), read.begin(), handle);
  std::transform(outputs.begin(), outputs.end(), written.begin(), handle);
  hooks->run(callbacks, Backward, read.data(), written.data(),
             reinterpret_cast<const int*>(requests.data()));
  if (!kernels_are_synchronous) context.async_on_complete();
}

const MXCallbackList* callbacks_of(const nnvm::NodeAttrs& node) {
  // `parsed` follows an unordered_map, which was a word shorter in GCC 4.8.
  constexpr size_t kOldMapBytes = 48;
  const auto* parsed = reinterpret_cast<const char*>(&node.dict) + kOldMapBytes;
  return nnvm::get<CustomParam>(*reinterpret_cast<const dmlc::any*>(parsed)).callbacks.get();
}

mxnet::ExecType execution_type(const nnvm::NodeAttrs& node) {
  const bool compiled = hooks->traits(callbacks_of(node)).compiled;
  return compiled ? mxnet::ExecType::kSync : mxnet::ExecType::kAsync;
}

// Stock inference takes an unknown rank for a scalar, and never looks at the output.
bool infer_shape(const nnvm::NodeAttrs& node, mxnet::ShapeVector* inputs,
                 mxnet::ShapeVector* outputs) {
  const MXCallbackList* callbacks = callbacks_of(node);
  if (!hooks->traits(callbacks).ours) return stock_infer_shape(node, inputs, outputs);
  const size_t count = inputs->size() + 1;
  const auto shape = [&](size_t i) -> mxnet::TShape& {
    return i < inputs->size() ? (*inputs)[i] : outputs->front();
  };
  std::vector<int> given;
  for (size_t i = 0; i < count; ++i) {
    if (shape(i).ndim() > 0) given.insert(given.end(), shape(i).begin(), shape(i).end());
  }
  std::array<int, kMaxInputs + 1> ranks{};
  std::array<int*, kMaxInputs + 1> extents{};
  int* next = given.data();
  for (size_t i = 0; i < count; ++i) {
    ranks[i] = shape(i).ndim();
    extents[i] = std::exchange(next, next + std::max(ranks[i], 0));
  }
  hooks->infer_shapes(callbacks, static_cast<int>(count), ranks.data(), extents.data());
  for (size_t i = 0; i < count; ++i) {
    if (ranks[i] >= 0) shape(i) = mxnet::TShape(extents[i], extents[i] + ranks[i]);
  }
  // An unknown extent may be an empty one. It passes, so that the plan can say what is wrong.
  return std::all_of(ranks.begin(), ranks.end(), [](int rank) { return rank >= 0; });
}

template <class Entry>
Entry& entry(const char* op, const char* attribute) {
  return const_cast<Entry&>(nnvm::Op::GetAttr<Entry>(attribute)[nnvm::Op::Get(op)]);
}

Compute* compute_entry(const char* op) {
  return entry<mxnet::FStatefulComputeEx>(op, "FStatefulComputeEx<cpu>").target<Compute>();
}

Stateless* stateless_entry(const char* op) {
  return entry<mxnet::FComputeEx>(op, "FComputeEx<cpu>").target<Stateless>();
}

}  // namespace
}  // namespace mxops

// Installs all or nothing, and returns which. The engine can't tell a node's device when it asks
// how to run it, so `synchronous` is for builds that have no GPU support.
extern "C" [[gnu::visibility("default")]] bool mxops_install_patch(const mxops::Hooks* bridge,
                                                                   bool synchronous) {
  using namespace mxops;
  if (hooks != nullptr) return true;
  Compute* forward = compute_entry("Custom");
  Compute* backward = compute_entry("_backward_Custom");
  Compute* function_backward = compute_entry("_backward_CustomFunction");
  auto* shapes = entry<mxnet::FInferShape>("Custom", "FInferShape").target<InferShape>();
  Stateless* deconvolution = stateless_entry("_backward_Deconvolution");
  Stateless* pool = stateless_entry("Pooling");
  if (forward == nullptr || backward == nullptr || function_backward == nullptr ||
      shapes == nullptr || deconvolution == nullptr || pool == nullptr) {
    return false;
  }

  hooks = bridge;
  hooks->follow_profiler(profiler_is_running);
  kernels_are_synchronous = synchronous;
  stock_forward = std::exchange(*forward, compute<false, &stock_forward>);
  stock_backward = std::exchange(*backward, compute<true, &stock_backward>);
  stock_function_backward =
      std::exchange(*function_backward, compute_queued<&stock_function_backward>);
  stock_deconvolution_backward = std::exchange(*deconvolution, deconvolution_backward);
  stock_pooling = std::exchange(*pool, pooling);
  stock_infer_shape = std::exchange(*shapes, infer_shape);
  if (synchronous) {
    entry<mxnet::FExecType>("Custom", "FExecType") = execution_type;
    entry<mxnet::FExecType>("_backward_Custom", "FExecType") = execution_type;
  }
  return true;
}

// Once an operator is done, a thread may still need the GIL to delete it, and fork() would keep the
// GIL while it joins that thread. The caller has the GIL, and lets go only if the joining is stuck,
// since what another Python thread pushes in the meantime could be lost.
extern "C" [[gnu::visibility("default")]] void mxops_renew_threads(void (*let_python_run)()) {
  constexpr std::chrono::milliseconds kPatience{20};
  const auto joining = std::async(std::launch::async, mxnet::pthread_atfork_prepare);
  while (joining.wait_for(kPatience) != std::future_status::ready) let_python_run();
  mxnet::pthread_atfork_parent();
}
