// Runs the launches that test_sanitizers.py writes to standard input, on exactly sized buffers.
// Each is run plainly, then threaded and streaming, and both runs must give the same bytes.
#include <cstdint>
#include <iostream>
#include <random>
#include <string>
#include <vector>

#include "kernels/call.h"

namespace {

using Bytes = std::vector<unsigned char>;

// Reads a length, then that many numbers. strtod, unlike a stream, knows "inf" and "nan".
template <class T>
std::vector<T> read_list() {
  size_t count = 0;
  std::cin >> count;
  std::vector<T> values(count);
  for (T& value : values) {
    std::string text;
    std::cin >> text;
    if constexpr (std::is_integral_v<T>) {
      value = std::stoll(text);
    } else {
      value = std::strtod(text.c_str(), nullptr);
    }
  }
  return values;
}

Bytes noise(int64_t size, unsigned seed) {
  std::minstd_rand random(seed + 1);
  Bytes bytes(size);
  // Without the exponent's top bit no float is NaN, whose bits depend on the order of operands.
  for (unsigned char& byte : bytes) byte = random() >> 8 & 0xbf;
  return bytes;
}

bool runs_alike(mxops::Kernel kernel) {
  const auto sizes = read_list<int64_t>();  // In bytes: the output, then the inputs.
  const auto integers = read_list<int64_t>();
  const auto reals = read_list<double>();
  mxops::Call call{{}, nullptr, integers.data(), reals.data()};
  std::vector<Bytes> inputs(sizes.size() - 1);
  for (size_t i = 0; i < inputs.size(); ++i) {
    inputs[i] = noise(sizes[i + 1], i);
    call.inputs[i] = inputs[i].data();
  }
  const auto run = [&](bool add, bool all_out) {
    // Different contents show an element that should have been written and was not.
    Bytes output = noise(sizes[0], all_out && !add ? 8 : 9);
    call.output = output.data();
    call.add = add;
    call.threads = all_out ? 3 : 1;
    call.exceeds_cache = all_out;
    kernel(call);
    return output;
  };
  return run(false, false) == run(false, true) && run(true, false) == run(true, true);
}

}  // namespace

int main() {
  int launches = 0;
  for (std::string name, dtype; std::cin >> name >> dtype; ++launches) {
    if (!runs_alike(mxops_find_kernel(name.c_str(), dtype.c_str()))) {
      std::cerr << "launch " << launches << ", " << name << ' ' << dtype << ": the runs differ\n";
      return 1;
    }
  }
  std::cout << launches << '\n';
}
