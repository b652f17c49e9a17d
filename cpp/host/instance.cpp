#include "host/instance.h"

#include <omp.h>
#include <pthread.h>

#include <algorithm>
#include <numeric>

#include "host/cached_graph.h"
#include "host/errors.h"

namespace mxops {
namespace {

// A common size of the last-level cache that one group of cores shares.
constexpr int64_t kCacheBytes = 32 << 20;

std::atomic<int> thread_limit{1};

// It only grows, so a warm call allocates nothing.
void* scratch_memory(int64_t bytes) {
  struct alignas(kScratchAlignment) Line {
    std::array<char, kScratchAlignment> bytes;
  };
  thread_local std::vector<Line> lines;
  const size_t needed = (bytes + kScratchAlignment - 1) / kScratchAlignment;
  if (lines.size() < needed) lines = std::vector<Line>(needed);
  return lines.data();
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

// Inference has seen the inputs, but not every gradient that a user can hand to backward().
void Instance::check(int slot, NDArrayHandle array) const {
  int dtype = -1;
  int rank = 0;
  const int* extents = nullptr;
  check_call(MXNDArrayGetDType(array, &dtype));
  check_call(MXNDArrayGetShapeEx(array, &rank, &extents));
  const int64_t size =
      std::accumulate(extents, extents + std::max(rank, 0), int64_t{1}, std::multiplies<>());
  const Layout& wanted = plan_->layouts[slot];
  if (dtype != wanted.dtype) {
    raise_if(contract_->op_type + ": a gradient must have the dtype of the array that it is for");
  }
  if (size != wanted.size) {
    raise_if(contract_->op_type + ": got an array of " + std::to_string(size) + " elements where " +
             std::to_string(wanted.size) + " were expected");
  }
}

Instance::Buffer Instance::buffer(const Slots& slots, int slot) const {
  if (slots[slot] == nullptr) return {};
  void* data = nullptr;
  check_call(MXNDArrayGetData(slots[slot], &data));
  return {static_cast<char*>(data), plan_->layouts[slot].bytes};
}

void Instance::launch(const Launch& launch, const Slots& slots, const Adds& adds,
                      uint64_t seed) const {
  Call call;
  std::array<Buffer, kMaxInputs> outputs;
  int64_t touched = 0;
  for (size_t i = 0; i < launch.writes.size(); ++i) {
    outputs[i] = buffer(slots, launch.writes[i]);
    call.outputs[i] = {outputs[i].data, adds[launch.writes[i]]};
    touched += outputs[i].bytes;
  }
  if (touched == 0) return;

  std::vector<std::vector<char>> copies;
  for (size_t i = 0; i < launch.reads.size(); ++i) {
    const Buffer input = buffer(slots, launch.reads[i]);
    call.inputs[i] = input.data;
    const Buffer& first = outputs[0];
    const bool is_output = input.data == first.data && input.bytes == first.bytes;
    if (launch.elementwise && launch.writes.size() == 1 && is_output) continue;
    touched += input.bytes;
    // `out=` can name the input, or a slice of it.
    if (std::any_of(outputs.begin(), outputs.begin() + launch.writes.size(),
                    [&](const Buffer& output) { return output.overlaps(input); })) {
      call.inputs[i] = copies.emplace_back(input.data, input.data + input.bytes).data();
    }
  }
  call.arguments = launch.arguments.data();
  if (launch.scratch_bytes > 0) call.scratch = scratch_memory(launch.scratch_bytes);
  call.seed = seed;
  call.threads = kernel_threads();
  call.exceeds_cache = touched > kCacheBytes;
  launch.kernel(call);
}

void Instance::run(bool backward, Slots& slots, const int* requests) {
  const Pass& pass = backward ? plan_->backward : plan_->forward;
  const int first_target = backward ? output_slot() + 1 : output_slot();
  const int end = first_target + (backward ? input_count() : 1);
  Adds adds{};
  bool is_wanted = false;
  for (int slot = first_target; slot < end; ++slot) {
    const int request = requests[slot - first_target];
    if (request == kRequestNothing || plan_->layouts[slot].size == 0) slots[slot] = nullptr;
    adds[slot] = request == kRequestAdd;
    is_wanted |= slots[slot] != nullptr;
  }
  if (!is_wanted) return;
  raise_if(pass.refusal);
  for (int slot = 0; slot < end; ++slot) {
    if (slots[slot] != nullptr) check(slot, slots[slot]);
  }
  if (contract_->observes) {
    NDArrayHandle arriving = slots[backward ? kGradientSlot : kFirstInputSlot];
    raise_if(frontend_->observe(*contract_, backward, arriving));
  }
  const uint64_t seed = noise_ && backward ? noise_->next_seed() : 0;
  try {
    if (pass.graph) pass.graph->run(slots, adds, seed);
    for (const Launch& each : pass.launches) launch(each, slots, adds, seed);
  } catch (const std::bad_alloc&) {
    raise_if(contract_->op_type + ": out of memory");
  } catch (const std::invalid_argument& refusal) {
    raise_if(contract_->op_type + ": " + refusal.what());
  }
}

}  // namespace mxops
