// Refusals, sizes that cannot overflow, and aligned memory.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <new>
#include <stdexcept>
#include <string>
#include <vector>

namespace mxops::engine {

constexpr int kLineBytes = 64;
constexpr int64_t kCacheBytes = 1 << 20;  // About what one core has to itself.
// Beyond any memory, and far enough from 2^63 for sums of such sizes.
constexpr int64_t kLargestSize = int64_t{1} << 44;

[[noreturn]] inline void refuse(const std::string& cause) { throw std::invalid_argument(cause); }

inline void require(bool holds, const char* cause) {
  if (!holds) refuse(cause);
}

template <class... Factor>
int64_t size_of(Factor... factors) {
  int64_t size = 1;
  for (const int64_t factor : {static_cast<int64_t>(factors)...}) {
    const bool overflows = __builtin_mul_overflow(size, factor, &size);
    require(!overflows && size <= kLargestSize, "an array would be too large");
  }
  return size;
}

constexpr int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return divide_up(a, b) * b; }

struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  [[nodiscard]] int64_t size() const { return end - begin; }
  [[nodiscard]] Range part(int64_t index, int64_t count) const {
    return {begin + size() * index / count, begin + size() * (index + 1) / count};
  }
};

struct Bytes {
  const uint8_t* data = nullptr;
  int64_t size = 0;
};

template <class T>
struct OnLines {
  using value_type = T;

  OnLines() = default;
  template <class Other>
  explicit OnLines(OnLines<Other> /*other*/) {}

  static T* allocate(size_t count) {
    return static_cast<T*>(::operator new(count * sizeof(T), std::align_val_t{kLineBytes}));
  }
  static void deallocate(T* data, size_t /*count*/) {
    ::operator delete(data, std::align_val_t{kLineBytes});
  }
  bool operator==(OnLines /*other*/) const { return true; }
  bool operator!=(OnLines /*other*/) const { return false; }
};

// For what kernels read: a vector that straddles two cache lines takes twice as long.
template <class T>
using Aligned = std::vector<T, OnLines<T>>;

// It starts on a cache line, and holds anything.
class Memory {
 public:
  explicit Memory(int64_t size = 0)
      : data_(
            static_cast<uint8_t*>(std::aligned_alloc(kLineBytes, round_up(size + 1, kLineBytes)))),
        size_(size) {
    if (!data_) throw std::bad_alloc();
  }

  [[nodiscard]] uint8_t* data() const { return data_.get(); }
  [[nodiscard]] int64_t size() const { return size_; }

 private:
  struct Free {
    void operator()(uint8_t* data) const { std::free(data); }
  };
  std::unique_ptr<uint8_t, Free> data_;
  int64_t size_;
};

}  // namespace mxops::engine
