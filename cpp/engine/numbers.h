// The weights and constants of a model's programs, which are one array of bytes.
#pragma once

#include "engine/program.h"

namespace mxops::engine {

// It tells arrays apart and shows damage. It is no signature.
uint64_t digest_of(Bytes bytes, uint64_t seed = 0);

// What the header says. Refuses numbers that don't belong to the text with that digest.
uint64_t stated_digest(Bytes numbers, uint64_t text_digest);

// Refuses numbers that have another digest than their header says.
void check_digest(Bytes numbers);

// A copy, since a parameter may change. It reads nothing beyond that, whatever it is asked for.
class Numbers {
 public:
  explicit Numbers(std::vector<uint8_t> bytes) : bytes_(std::move(bytes)) {}

  [[nodiscard]] int64_t size() const { return static_cast<int64_t>(bytes_.size()); }

  // Repeated up to `count`.
  [[nodiscard]] std::vector<float> floats(Constant constant, int64_t count) const;
  // The same, for whole numbers from `least` to `most`.
  [[nodiscard]] std::vector<int32_t> integers(Constant constant, int64_t count, int64_t least,
                                              int64_t most) const;
  [[nodiscard]] Bytes codes(const Weights& weights, int64_t count) const;

 private:
  [[nodiscard]] Bytes part(int64_t offset, int64_t size) const;

  std::vector<uint8_t> bytes_;
};

// The weights in `range`, from all their codes.
void decode(const Weights& weights, const uint8_t* codes, Range range, float* levels);

}  // namespace mxops::engine
