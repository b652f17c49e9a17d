// A layer on bits reads its input from a band of rows that each thread prepares for itself.
#pragma once

#include "engine/packing.h"

namespace mxops::engine {

// The band has the pairs of words that vector/bits.h multiplies. After it, in the same places, are
// the counts for the windows that begin there.
class Pairing {
 public:
  Pairing(const Place& input, const Filters& filters, int64_t columns, int upper_code);

  [[nodiscard]] const Place& input() const { return input_; }
  [[nodiscard]] const Place& place() const { return place_; }
  // From a window's first pair to its count.
  [[nodiscard]] int64_t to_count() const { return room_ + kWordBytes; }
  [[nodiscard]] int64_t scratch() const { return 2 * room_; }

  // Whether the band can hold two rows of windows that begin so many bytes apart in it.
  [[nodiscard]] bool holds(int64_t distance) const { return distance <= most_distance_; }
  // With those rows, and all between them. The first begins at `corner`, in the input.
  void fill(const uint8_t* corner, int64_t distance, uint8_t* band) const;

 private:
  Place input_;
  Place place_;
  int upper_code_;
  int64_t group_bytes_;  // In the input.
  std::vector<int64_t> pairs_of_group_;
  std::vector<int64_t> taps_;
  int64_t row_of_corners_;
  int64_t most_distance_;
  int64_t room_;
};

}  // namespace mxops::engine
