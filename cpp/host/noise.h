// Seeds for operators that draw noise.
//
// MXNet's generators belong to the thread that pushes an operator and are out of a Custom
// operator's reach. So a seed is derived from the user's seed, the operator's identity and its
// number of draws. The identity is the seed that the user last chose before it was created, and
// its place among those created since. None of these depends on how the engine schedules its work.
#pragma once

#include <atomic>
#include <cstdint>

namespace mxops {

class NoiseStream {
 public:
  // Starts all streams afresh, those that exist already included.
  static void reseed(uint64_t seed, bool chosen_by_user) {
    user_seed_ = seed;
    if (chosen_by_user) next_identity_ = scramble(seed);
    ++seedings_;
  }

  // The engine runs one pass of an operator at a time, so this needs no lock.
  uint64_t next_seed() {
    if (seeding_ != seedings_) {
      seeding_ = seedings_;
      draws_ = 0;
    }
    return scramble(scramble(scramble(user_seed_) + identity_) + draws_++);
  }

 private:
  // The constants are those of SplitMix64.
  static uint64_t scramble(uint64_t bits) {
    bits += 0x9e3779b97f4a7c15ULL;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9ULL;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111ebULL;
    return bits ^ bits >> 31;
  }

  static inline std::atomic<uint64_t> user_seed_{0}, next_identity_{0}, seedings_{0};

  uint64_t identity_ = next_identity_++;
  uint64_t seeding_ = 0;
  uint64_t draws_ = 0;
};

}  // namespace mxops
