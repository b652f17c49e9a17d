#include "host/bridge.h"

#include <algorithm>
#include <cstring>
#include <string_view>
#include <unordered_map>

#include "host/answers.h"
#include "host/at_once.h"
#include "host/errors.h"
#include "host/instance.h"
#include "host/profiling.h"

namespace mxops {
namespace {

Frontend frontend;
std::atomic<const std::string*> setting;

// A payload with the list of callbacks that MXNet calls on it. Callback 0 deletes it.
template <class Payload, size_t Count>
struct Exposed {
  static int destroy(void* self) {
    delete static_cast<Exposed*>(self);
    return 1;
  }

  static Payload& from(void* self) { return static_cast<Exposed*>(self)->payload; }

  // Null if the list is someone else's.
  static Payload* find(const MXCallbackList* list) {
    return list->callbacks[0] == erase(destroy) ? &from(list->contexts[0]) : nullptr;
  }

  template <class... Callback>
  static Payload& fill(MXCallbackList* list, Payload payload, Callback... callbacks) {
    static_assert(1 + sizeof...(Callback) == Count);
    auto* self = new Exposed{std::move(payload), {erase(destroy), erase(callbacks)...}, {}};
    self->contexts.fill(self);
    *list = {static_cast<int>(Count), self->callbacks.data(), self->contexts.data()};
    return self->payload;
  }

  template <class Function>
  static MXGenericCallback erase(Function function) {
    return reinterpret_cast<MXGenericCallback>(reinterpret_cast<void (*)()>(function));
  }

  Payload payload;
  std::array<MXGenericCallback, Count> callbacks;
  std::array<void*, Count> contexts;
};

using Node = Exposed<std::shared_ptr<const Contract>, kCustomOpPropBackwardInferStorageType + 1>;
using Operator = Exposed<Instance, kCustomOpBackward + 1>;

// Without the host patch, and for the nd formulas, MXNet calls this on a thread of its own. It
// hands over the arrays, in slot order.
template <bool Backward>
int run_queued(int count, void** arrays, int* /*tags*/, const int* requests, int /*is_train*/,
               void* self) {
  Instance& instance = Operator::from(self);
  Slots slots{};
  if (Backward) {
    for (const int slot : instance.contract().dependencies) slots[slot] = arrays[slot];
    const int first_target = instance.output_slot() + 1;
    std::copy(arrays + first_target, arrays + count, slots.begin() + first_target);
  } else {
    std::copy_n(arrays, count, slots.begin() + kFirstInputSlot);
  }
  const auto release = [count](void** all) { std::for_each(all, all + count, MXNDArrayFree); };
  const std::unique_ptr<void*, decltype(release)> owned(arrays, release);
  instance.run(Backward, slots, requests);
  return 1;
}

void run_inline(const MXCallbackList* list, bool backward, const NDArrayHandle* inputs,
                const NDArrayHandle* outputs, const int* requests) {
  Instance& instance = *Operator::find(list);
  Slots slots{};
  if (backward) {
    for (const int slot : instance.contract().dependencies) slots[slot] = *inputs++;
    std::copy_n(outputs, instance.input_count(), slots.begin() + instance.output_slot() + 1);
  } else {
    std::copy_n(inputs, instance.input_count(), slots.begin() + kFirstInputSlot);
    slots[instance.output_slot()] = outputs[0];
  }
  const ProfiledSpan span(backward ? "_backward_" : "", instance.contract().op_type);
  instance.run(backward, slots, requests);
}

// MXNet copies a list before it asks for the next.
int give_names(char*** list, const std::vector<std::string>& names) {
  thread_local std::vector<char*> pointers;
  pointers.clear();
  for (const std::string& name : names) pointers.push_back(const_cast<char*>(name.c_str()));
  pointers.push_back(nullptr);
  *list = pointers.data();
  return 1;
}

int list_arguments(char*** list, void* self) {
  return give_names(list, Node::from(self)->arguments);
}

int list_outputs(char*** list, void* /*self*/) {
  static const std::vector<std::string> kNames{"output"};
  return give_names(list, kNames);
}

int list_auxiliary_states(char*** list, void* /*self*/) { return give_names(list, {}); }

// Only without the host patch.
int infer_shape(int count, int* ranks, int** extents, void* self) {
  ranks[count - 1] = -1;
  infer_shapes(frontend, *Node::from(self), count, ranks, extents);
  // This interface can't say "unknown". Outside NumPy mode, MXNet reads rank 0 that way.
  std::replace(ranks, ranks + count, -1, 0);
  return 1;
}

void infer_all_shapes(const MXCallbackList* list, int count, int* ranks, int** extents) {
  infer_shapes(frontend, **Node::find(list), count, ranks, extents);
}

int infer_type(int count, int* dtypes, void* self) {
  infer_dtypes(frontend, *Node::from(self), count, dtypes);
  return 1;
}

int infer_storage(int count, int* storage_types, void* self) {
  for (int* type = storage_types; type < storage_types + count; ++type) {
    if (*type > kDense) raise_if(frontend.check_storage(*Node::from(self), *type));
    *type = kDense;
  }
  return 1;
}

int infer_backward_storage(int count, int* storage_types, int* /*tags*/, void* self) {
  return infer_storage(count, storage_types, self);
}

int declare_dependencies(const int* /*gradients*/, const int* /*inputs*/, const int* /*outputs*/,
                         int* count, int** slots, void* self) {
  const std::vector<int>& dependencies = Node::from(self)->dependencies;
  *count = static_cast<int>(dependencies.size());
  *slots = const_cast<int*>(dependencies.data());
  return 1;
}

// NOLINTBEGIN(misc-const-correctness): MXNet fixes these signatures
int create_operator(const char* device, int count, unsigned** extents, const int* ranks,
                    const int* dtypes, MXCallbackList* list, void* self) {
  const std::shared_ptr<const Contract>& contract = Node::from(self);
  const bool on_cpu = std::strncmp(device, "cpu", 3) == 0;
  std::vector<Spec> inputs(count);
  for (int i = 0; i < count; ++i) {
    inputs[i] = {true, Shape(extents[i], extents[i] + ranks[i]), dtypes[i]};
  }
  auto plan = find_plan(frontend, *contract, inputs, on_cpu);
  Operator::fill(list, Instance(&frontend, contract, std::move(plan)), run_queued<false>,
                 run_queued<true>);
  return 1;
}

// MXNet adds attributes such as __lr_mult__ to the nodes of a graph.
bool is_host_attribute(std::string_view name) {
  return name.size() > 4 && name.substr(0, 2) == "__" && name.substr(name.size() - 2) == "__";
}

int create_node(const char* op_type, int count, const char** names, const char** values,
                MXCallbackList* list) {
  // First, because MXNet deletes the node through this list even if we throw.
  auto& contract = Node::fill(list, nullptr, list_arguments, list_outputs, list_auxiliary_states,
                              infer_shape, declare_dependencies, create_operator, infer_type,
                              infer_storage, infer_backward_storage);
  std::string key;
  const auto add = [&key](const char* text) { key.append(text, std::strlen(text) + 1); };
  add(setting.load()->c_str());
  add(op_type);
  for (int i = 0; i < count; ++i) {
    if (is_host_attribute(names[i])) continue;
    add(names[i]);
    add(values[i]);
  }
  contract = find_contract(frontend, key);
  return 1;
}
// NOLINTEND(misc-const-correctness)

NodeTraits traits(const MXCallbackList* list) {
  const auto* contract = Node::find(list);
  if (contract == nullptr) return {};
  return {true, (*contract)->compiled};
}

bool is_compiled(const MXCallbackList* list) {
  const Instance* instance = Operator::find(list);
  return instance != nullptr && instance->compiled();
}

}  // namespace

void connect_frontend(const Frontend& new_frontend) { frontend = new_frontend; }

void select_setting(const std::string& name) {
  // Another thread may still be reading the last name, so none is ever freed.
  static std::unordered_map<std::string, std::string> names;
  setting = &names.emplace(name, name).first->second;
}

int register_op_type(const char* op_type) { return MXCustomOpRegister(op_type, create_node); }

NDArrayHandle call_at_once(const std::string& description,
                           const std::vector<NDArrayHandle>& inputs) {
  return call_at_once(frontend, *setting.load() + '\0' + description, inputs);
}

const Hooks* patch_hooks() {
  static const Hooks kHooks{traits, infer_all_shapes, is_compiled, run_inline,
                            ProfiledSpan::follow};
  return &kHooks;
}

}  // namespace mxops
