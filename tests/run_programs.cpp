// Runs programs by every method, and then damaged copies of them. test_sanitizers.py builds it.
//
// Each argument is a folder with a program's text, numbers and shape, an input and its output.
#include <algorithm>
#include <cstring>
#include <fstream>
#include <iostream>
#include <iterator>
#include <random>
#include <sstream>

#include "engine/engine.h"

namespace {

constexpr int kPreferences = 6;
constexpr int64_t kMostWork = 1 << 22;

template <class T>
std::vector<T> read_file(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  const std::string bytes(std::istreambuf_iterator<char>(file), {});
  std::vector<T> items(bytes.size() / sizeof(T));
  std::memcpy(items.data(), bytes.data(), bytes.size());
  return items;
}

// Its arrays have just their size, so that a stray read shows.
struct Case {
  std::vector<char> text;
  std::vector<uint8_t> numbers;
  std::vector<int64_t> shape;
  std::vector<float> input;

  // Empty if it is refused, or would take long.
  [[nodiscard]] std::vector<float> run(int preference, int threads, int64_t most_work) const {
    const MxopsProgram program{text.data(), static_cast<int64_t>(text.size()), 1, shape.data()};
    std::vector<MxopsStep> steps(text.size());
    auto count = static_cast<int64_t>(steps.size());
    if (mxops_engine_describe(&program, steps.data(), &count) != nullptr) return {};
    steps.resize(count);
    const auto size = [](const MxopsStep& step) {
      return step.channels * step.rows * step.columns;
    };
    const auto is_long = [&](const MxopsStep& step) {
      return step.products / 16 + size(step) > most_work;
    };
    if (std::any_of(steps.begin(), steps.end(), is_long)) return {};
    std::vector<float> output(shape[0] * size(steps.back()));
    const void* const inputs = input.data();
    const MxopsCall call{numbers.data(), static_cast<int64_t>(numbers.size()),
                         &inputs,        output.data(),
                         threads,        preference};
    return mxops_engine_run(&program, &call, nullptr) == nullptr ? output : std::vector<float>{};
  }

  // As a forger would, so that the damage gets past the digests.
  void seal() {
    if (numbers.size() < 32) return;
    const auto put = [this](size_t at, const void* bytes, size_t size) {
      const uint64_t digest =
          mxops_engine_digest(static_cast<const uint8_t*>(bytes), static_cast<int64_t>(size));
      std::memcpy(&numbers[at], &digest, sizeof digest);
    };
    put(24, text.data(), text.size());
    put(8, &numbers[16], numbers.size() - 16);
  }

  void damage(std::mt19937& random) {
    const auto below = [&random](size_t count) { return random() % count; };
    std::istringstream stream(std::string(text.begin(), text.end()));
    std::vector<std::string> words(std::istream_iterator<std::string>(stream), {});
    std::string& word = words[below(words.size())];
    const size_t kind = below(12);
    if (kind < 5)
      word =
          std::to_string(std::strtol(word.c_str(), nullptr, 10) + static_cast<int>(below(7)) - 3);
    if (kind == 5) word = std::to_string(int64_t{1} << (below(2) == 0 ? below(7) : 20 + below(43)));
    if (kind == 6 || kind == 7) word = words[below(words.size())];
    if (kind == 8) words.erase(words.begin() + static_cast<int>(below(words.size())));
    if (kind == 9) numbers.resize(below(numbers.size()) + 1);
    for (int i = 0; kind == 10 && i < 50; ++i) numbers[below(numbers.size())] = random();
    std::string joined;
    for (const std::string& each : words) joined += each + " ";
    text = {joined.begin(),
            joined.end() - (kind == 11 ? static_cast<int>(below(joined.size())) : 0)};
    numbers.shrink_to_fit();
  }
};

}  // namespace

// NOLINTNEXTLINE(bugprone-exception-escape): an exception is a failure of the test
int main(int count, char** arguments) {
  const std::vector<std::string> folders(arguments + 2, arguments + count);
  const int trials = std::stoi(arguments[1]);
  int accepted = 0;
  std::mt19937 random(trials);
  for (const std::string& folder : folders) {
    const Case whole{read_file<char>(folder + "/text"), read_file<uint8_t>(folder + "/numbers"),
                     read_file<int64_t>(folder + "/shape"), read_file<float>(folder + "/input")};
    const auto wanted = read_file<float>(folder + "/output");
    for (int preference = 1; preference < kPreferences; ++preference) {
      if (whole.run(preference, 1 + preference % 2, INT64_MAX) != wanted) {
        std::cerr << folder << " differs with preference " << preference << '\n';
      }
    }
    for (int trial = 0; trial < trials; ++trial) {
      Case damaged = whole;
      damaged.damage(random);
      if (trial % 8 != 0) damaged.seal();
      accepted += damaged.run(trial % kPreferences, 1, kMostWork).empty() ? 0 : 1;
    }
  }
  std::cout << accepted << '\n';
}
