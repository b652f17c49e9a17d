#include "host/instance.h"

#include <omp.h>
#include <pthread.h>

#include <algorithm>
#include <numeric>
#include <stdexcept>

namespace mxops {
namespace {

// MXNet's OpReqType.
constexpr int kRequestNothing = 0;
constexpr int kRequestAdd = 3;

// A common size of the last-level cache that one group of cores shares.
constexpr int64_t kCacheBytes = 32 << 20;

std::atomic<int> thread_limit{1};

void check_call(int status) {
  if (status != 0) throw std::runtime_error(MXGetLastError());
}

}  // namespace

int kernel_threads() { return std::min(thread_limit.load(), omp_get_max_threads()); }

void follow_host_threads(int limit) {
  thread_limit = std::min(limit, omp_get_max_threads());
  // Like MXNet, use one thread in a forked child: libgomp would wait for the parent's.
  pthread_atfork(nullptr, nullptr, [] { thread_limit = 1; });
}

Instance::Instance(const Frontend* frontend, std::shared_ptr<const Contract> contract,
                   std::shared_ptr<const Plan> plan)
    : frontend_(frontend), contract_(std::move(contract)), plan_(std::move(plan)) {
  if (contract_->draws_noise) noise_.emplace();
}

int64_t Instance::size_of(int slot) const {
  return slot == kGradientSlot || slot == output_slot() ? plan_->output_size : plan_->input_size;
}

// Inference has seen the inputs, but not every gradient that a user can hand to backward().
void Instance::check(int slot, NDArrayHandle array) const {
  int dtype = -1;
  int rank = 0;
  const int* extents = nullptr;
  check_call(MXNDArrayGetDType(array, &dtype));
  check_call(MXNDArrayGetShapeEx(array, &rank, &extents));
  const int64_t size =
      std::accumulate(extents, extents + std::max(rank, 0), int64_t{1}, std::multiplies<>());
  if (dtype != plan_->dtype || size != size_of(slot)) {
    const char* op_type = contract_->key.c_str() + contract_->key.find('\0') + 1;
    throw std::runtime_error(std::string(op_type) + ": got an array of " + std::to_string(size) +
                             " elements where " + std::to_string(size_of(slot)) +
                             " of the input's dtype were expected");
  }
}

Instance::Buffer Instance::buffer(const Slots& slots, int slot) const {
  void* data = nullptr;
  check_call(MXNDArrayGetData(slots[slot], &data));
  return {static_cast<char*>(data), size_of(slot) * plan_->item_bytes};
}

void Instance::launch(const Launch& launch, const Slots& slots, int target, bool add,
                      uint64_t seed) const {
  const Buffer output = buffer(slots, target);
  Call call{{}, output.data, launch.integers.data(), launch.reals.data(), seed, kernel_threads(),
            add};
  std::array<std::vector<char>, kMaxReads> copies;
  int64_t touched = output.bytes;
  for (size_t i = 0; i < launch.reads.size(); ++i) {
    const Buffer input = buffer(slots, launch.reads[i]);
    const bool in_place = launch.elementwise && input.data == output.data;
    call.inputs[i] = input.data;
    if (in_place) continue;
    touched += input.bytes;
    // `out=` can name the input, or a slice of it.
    if (input.data < output.data + output.bytes && output.data < input.data + input.bytes) {
      copies[i].assign(input.data, input.data + input.bytes);
      call.inputs[i] = copies[i].data();
    }
  }
  call.exceeds_cache = touched > kCacheBytes;
  launch.kernel(call);
}

void Instance::run(bool backward, Slots slots, const int* requests) {
  const int first_target = backward ? output_slot() + 1 : output_slot();
  const int targets = backward ? input_count() : 1;
  if (size_of(first_target) == 0) return;
  for (int i = 0; i < targets; ++i) {
    if (requests[i] == kRequestNothing) slots[first_target + i] = nullptr;
  }
  for (int slot = 0; slot < kSlots; ++slot) {
    if (slots[slot] != nullptr) check(slot, slots[slot]);
  }
  const uint64_t seed = noise_ && backward ? noise_->next_seed() : 0;
  if (!compiled()) {
    const auto error =
        frontend_->compute(*contract_, *plan_, backward, slots.data(), requests, seed);
    if (!error.empty()) throw std::runtime_error(error);
    return;
  }
  for (int i = 0; i < targets; ++i) {
    if (slots[first_target + i] == nullptr) continue;
    const Launch& pass = plan_->launches[backward ? 1 + i : 0];
    launch(pass, slots, first_target + i, requests[i] == kRequestAdd, seed);
  }
}

}  // namespace mxops
