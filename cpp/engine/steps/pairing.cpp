#include "engine/steps/pairing.h"

#include <cstring>

namespace mxops::engine {
namespace {

// A band stays in the first cache, but has enough rows for few to be prepared twice.
constexpr int64_t kBandBytes = 1 << 13;
constexpr int64_t kLeastBandRows = 8;

}  // namespace

Pairing::Pairing(const Place& input, const Filters& filters, int64_t columns, int upper_code)
    : input_(input), upper_code_(upper_code), group_bytes_(filters.channels() / 8) {
  const int64_t padded = bytes_in_pairs(filters.channels());
  const auto widened = [&](int64_t bytes) { return size_of(bytes / group_bytes_, padded); };
  place_ = {Storage::kBits,      true, 0, widened(input.image), widened(input.row),
            widened(input.pixel)};
  for (int64_t byte = 0; byte < padded; byte += kPairBytes) pairs_of_group_.push_back(byte);
  const auto& [down, across] = filters.windows();
  for (int64_t y = 0; y < down.reach(); y += down.dilation) {
    for (int64_t x = 0; x < across.reach(); x += across.dilation) {
      taps_.push_back(y * place_.row + x * place_.pixel);
    }
  }
  row_of_corners_ = ((columns - 1) * across.stride + 1) * place_.pixel;
  most_distance_ = std::max(kBandBytes, kLeastBandRows * place_.row);
  const int64_t overhang = (kNeighboursAtOnce + 1) * std::max<int64_t>(padded, kLineBytes);
  room_ = round_up(most_distance_ + row_of_corners_ + taps_.back() + overhang, kLineBytes);
}

void Pairing::fill(const uint8_t* corner, int64_t distance, uint8_t* band) const {
  const int64_t padded = pairs_of_group_.back() + kPairBytes;
  const int64_t corners = distance + row_of_corners_;
  const int64_t bytes = corners + taps_.back();
  if (padded > group_bytes_) {
    for (uint8_t* group = band; group < band + bytes; group += padded, corner += group_bytes_) {
      uint64_t last = 0;
      std::memcpy(&last, corner + pairs_of_group_.back(), kWordBytes);
      std::memcpy(group + pairs_of_group_.back(), &last, kPairBytes);
      if (padded > kPairBytes) std::memcpy(group, corner, pairs_of_group_.back());
    }
    corner = band;
  }
  uint8_t* counts = band + room_;
  pair_up(corner, bytes, -upper_code_, band, counts);
  if (pairs_of_group_.size() > 1) add_neighbours(counts, bytes, padded, pairs_of_group_);
  if (taps_.size() > 1) add_neighbours(counts, corners, padded, taps_);
}

}  // namespace mxops::engine
