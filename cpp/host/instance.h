// An operator that is bound to shapes and a device, and can run.
#pragma once

#include <mxnet/c_api.h>

#include <memory>
#include <optional>

#include "host/noise.h"
#include "host/plan.h"

namespace mxops {

// How many threads a kernel that is started on this thread may use.
int kernel_threads();

// Takes MXNet's thread count from the calling thread, and at most `limit`.
void follow_host_threads(int limit);

class Instance {
 public:
  Instance(const Frontend* frontend, std::shared_ptr<const Contract> contract,
           std::shared_ptr<const Plan> plan);

  [[nodiscard]] bool compiled() const { return plan_->compiled; }
  [[nodiscard]] const Contract& contract() const { return *contract_; }
  [[nodiscard]] int input_count() const { return static_cast<int>(contract_->arguments.size()); }
  [[nodiscard]] int output_slot() const { return kFirstInputSlot + input_count(); }

  // Slots that the pass doesn't use are null. There is one request for each array it writes.
  void run(bool backward, Slots& slots, const int* requests);

 private:
  using Adds = std::array<bool, kSlots>;

  struct Buffer {
    char* data = nullptr;
    int64_t bytes = 0;

    [[nodiscard]] bool overlaps(const Buffer& other) const {
      return data < other.data + other.bytes && other.data < data + bytes;
    }
  };

  void check(int slot, NDArrayHandle array) const;
  [[nodiscard]] Buffer buffer(const Slots& slots, int slot) const;
  void launch(const Launch& launch, const Slots& slots, const Adds& adds, uint64_t seed) const;

  const Frontend* frontend_;
  std::shared_ptr<const Contract> contract_;
  std::shared_ptr<const Plan> plan_;
  std::optional<NoiseStream> noise_;
};

}  // namespace mxops
