// Runs the launches that test_sanitizers.py writes to standard input, on exactly sized buffers.
// Each is run plainly, then threaded and streaming, and both runs must give the same bytes.
#include <cstdint>
#include <cstring>
#include <iostream>
#include <new>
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

Bytes noise(int64_t size, unsigned seed) {
  std::minstd_rand random(seed + 1);
  Bytes bytes(size);
  // Without the exponent's top bit no float is NaN, whose bits depend on the order of operands.
  for (unsigned char& byte : bytes) byte = random() >> 8 & 0xbf;
  return bytes;
}

bool runs_alike(const mxops::Kernel& kernel) {
  const auto output_bytes = read_list();
  const auto input_bytes = read_list();
  const auto arguments = read_list();
  const int64_t scratch_bytes = read_list()[0];
  mxops::Call call;
  call.arguments = arguments.data();
  std::vector<Bytes> inputs(input_bytes.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    inputs[i] = noise(input_bytes[i], i);
    call.inputs[i] = inputs[i].data();
  }
  const auto run = [&](bool add, bool all_out) {
    // Different contents show an element that should have been written and was not.
    std::vector<Bytes> outputs(output_bytes.size());
    for (size_t i = 0; i < outputs.size(); ++i) {
      outputs[i] = noise(output_bytes[i], all_out && !add ? 8 : 9);
      call.outputs[i] = {outputs[i].data(), add};
    }
    constexpr std::align_val_t kAlignment{mxops::kScratchAlignment};
    call.scratch =
        std::memset(operator new(scratch_bytes, kAlignment), all_out ? 1 : 2, scratch_bytes);
    call.threads = all_out ? 3 : 1;
    call.exceeds_cache = all_out;
    kernel.run(call);
    operator delete(call.scratch, kAlignment);
    return outputs;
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
