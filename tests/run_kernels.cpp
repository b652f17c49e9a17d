// Runs the launches that test_sanitizers.py writes to standard input, on exactly sized buffers.
// Each is run plainly, then threaded and streaming, and both runs must give the same bytes.
#include <sanitizer/asan_interface.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <cstring>
#include <deque>
#include <iostream>
#include <map>
#include <random>
#include <string>
#include <vector>

#include "kernels/call.h"

namespace {

using Bytes = std::vector<unsigned char>;

// Reads a length, then that many numbers.
std::vector<int64_t> read_list() {
  size_t count = 0;
  std::cin >> count;
  std::vector<int64_t> values(count);
  for (int64_t& value : values) std::cin >> value;
  return values;
}

// The start of a stream, which is kept, because drawing takes longer than most kernels.
Bytes noise(int64_t size, unsigned seed) {
  static std::map<unsigned, std::pair<std::minstd_rand, Bytes>> streams;
  auto& [random, drawn] = streams.try_emplace(seed, seed + 1, Bytes{}).first->second;
  // Without the exponent's top bit no float is NaN, whose bits depend on the order of operands.
  while (static_cast<int64_t>(drawn.size()) < size) drawn.push_back(random() >> 8 & 0xbf);
  return {drawn.begin(), drawn.begin() + size};
}

// A copy of some bytes that touches an unreadable page, either at its start or at its end.
// AddressSanitizer does not see masked loads and stores, but the processor faults on them.
class Guarded {
 public:
  Guarded(const Bytes& bytes, bool at_end)
      : size_(bytes.size()), room_((size_ + page() - 1) / page() * page()) {
    void* mapped = mmap(nullptr, room_ + 2 * page(), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    start_ = static_cast<unsigned char*>(mapped) + page();
    mprotect(start_, room_, PROT_READ | PROT_WRITE);
    data_ = at_end ? start_ + room_ - size_ : start_;
    ASAN_POISON_MEMORY_REGION(start_, room_);
    ASAN_UNPOISON_MEMORY_REGION(data_, size_);
    if (size_ > 0) std::memcpy(data_, bytes.data(), size_);
  }
  Guarded(const Guarded&) = delete;
  Guarded& operator=(const Guarded&) = delete;
  ~Guarded() {
    ASAN_UNPOISON_MEMORY_REGION(start_, room_);
    munmap(start_ - page(), room_ + 2 * page());
  }

  [[nodiscard]] unsigned char* data() const { return data_; }
  [[nodiscard]] Bytes bytes() const { return {data_, data_ + size_}; }

 private:
  static size_t page() { return sysconf(_SC_PAGESIZE); }

  size_t size_, room_;
  unsigned char *start_, *data_;
};

bool runs_alike(const mxops::Kernel& kernel) {
  const auto output_bytes = read_list();
  const auto input_bytes = read_list();
  const auto arguments = read_list();
  const int64_t scratch_bytes = read_list()[0];
  std::vector<Bytes> contents(input_bytes.size());
  for (size_t i = 0; i < contents.size(); ++i) contents[i] = noise(input_bytes[i], i);
  const auto run = [&](bool add, bool all_out) {
    const bool at_end = add == all_out;
    mxops::Call call;
    call.arguments = arguments.data();
    call.threads = all_out ? 3 : 1;
    call.exceeds_cache = all_out;
    std::deque<Guarded> inputs;
    for (size_t i = 0; i < contents.size(); ++i) {
      call.inputs[i] = inputs.emplace_back(contents[i], at_end).data();
    }
    // Different contents show an element that should have been written and was not.
    std::deque<Guarded> outputs;
    for (size_t i = 0; i < output_bytes.size(); ++i) {
      const Bytes before = noise(output_bytes[i], all_out && !add ? 8 : 9);
      call.outputs[i] = {outputs.emplace_back(before, at_end).data(), add};
    }
    // Only a kernel without inputs may depend on what is in scratch.
    const Guarded scratch(Bytes(scratch_bytes, all_out || contents.empty() ? 1 : 2),
                          at_end && scratch_bytes % mxops::kScratchAlignment == 0);
    call.scratch = scratch.data();
    kernel.run(call);
    std::vector<Bytes> results(outputs.size());
    for (size_t i = 0; i < results.size(); ++i) results[i] = outputs[i].bytes();
    return results;
  };
  return run(false, false) == run(false, true) && run(true, false) == run(true, true);
}

}  // namespace

int main() {
  int launches = 0;
  for (std::string name, dtype; std::cin >> name >> dtype; ++launches) {
    if (!runs_alike(*mxops_find_kernel(name.c_str(), dtype.c_str()))) {
      std::cerr << "launch " << launches << ", " << name << ' ' << dtype << ": the runs differ\n";
      return 1;
    }
  }
  std::cout << launches << '\n';
}
