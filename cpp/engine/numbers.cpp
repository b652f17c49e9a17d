#include "engine/numbers.h"

#include <cmath>
#include <cstring>

namespace mxops::engine {
namespace {

// In words of 64 bits. The digests of the texts follow.
enum Header : uint8_t { kMagic, kDigest, kTextCount, kTexts };

constexpr std::string_view kMagicWord = "mxops-p2";
constexpr int64_t kWordBytes = sizeof(uint64_t);

uint64_t word_at(const uint8_t* data, int64_t index) {
  uint64_t word = 0;
  std::memcpy(&word, data + index * kWordBytes, kWordBytes);
  return word;
}

uint64_t mix(uint64_t state, uint64_t word) {
  const uint64_t product = (state ^ word) * 0x9e3779b97f4a7c15;
  return product ^ product >> 32;
}

}  // namespace

// Four chains, so that a multiplication need not wait for the one before it.
uint64_t digest_of(Bytes bytes, uint64_t seed) {
  constexpr int64_t kChains = 4;
  constexpr int64_t kBlock = kChains * kWordBytes;
  std::array<uint64_t, kChains> states{1, 2, 3, 4};
  const auto take = [&states](const uint8_t* block) {
#pragma GCC unroll 4
    for (int i = 0; i < kChains; ++i) states[i] = mix(states[i], word_at(block, i));
  };
  const int64_t whole = bytes.size / kBlock * kBlock;
  for (int64_t start = 0; start < whole; start += kBlock) take(bytes.data + start);
  std::array<uint8_t, kBlock> rest{};
  std::copy(bytes.data + whole, bytes.data + bytes.size, rest.begin());
  take(rest.data());
  uint64_t digest = mix(seed, bytes.size);
  for (const uint64_t word : states) digest = mix(digest, word);
  return digest;
}

uint64_t stated_digest(Bytes numbers, uint64_t text_digest) {
  const int64_t words = numbers.size / kWordBytes;
  require(words > kTexts && std::memcmp(numbers.data, kMagicWord.data(), kWordBytes) == 0,
          "its parameter holds no packed model; load the parameters that were saved with it");
  const uint64_t count = std::min<uint64_t>(word_at(numbers.data, kTextCount), words - kTexts);
  for (int64_t i = 0; i < static_cast<int64_t>(count); ++i) {
    if (word_at(numbers.data, kTexts + i) == text_digest) return word_at(numbers.data, kDigest);
  }
  refuse(
      "these parameters belong to another graph, or this graph is damaged; load the symbol and "
      "the parameters that were saved together");
}

void check_digest(Bytes numbers) {
  const int64_t start = kTextCount * kWordBytes;
  require(digest_of({numbers.data + start, numbers.size - start}) == word_at(numbers.data, kDigest),
          "its parameter is damaged: the bytes don't match their digest");
}

Bytes Numbers::part(int64_t offset, int64_t size) const {
  require(offset + size <= this->size(), "the program is damaged: it reads beyond its parameter");
  return {bytes_.data() + offset, size};
}

std::vector<float> Numbers::floats(Constant constant, int64_t count) const {
  const Bytes stored = part(constant.offset, size_of(constant.count, sizeof(float)));
  std::vector<float> values(count);
  std::memcpy(values.data(), stored.data, std::min(count, constant.count) * sizeof(float));
  for (int64_t i = constant.count; i < count; ++i) values[i] = values[i - constant.count];
  return values;
}

std::vector<int32_t> Numbers::integers(Constant constant, int64_t count, int64_t least,
                                       int64_t most) const {
  const std::vector<float> values = floats(constant, count);
  for (const double value : values) {
    require(value >= static_cast<double>(least) && value <= static_cast<double>(most) &&
                value == std::floor(value),
            "the program is damaged: a zero point or a channel is out of range");
  }
  return {values.begin(), values.end()};
}

Bytes Numbers::codes(const Weights& weights, int64_t count) const {
  return part(weights.offset, divide_up(size_of(count, weights.bits), 8));
}

void decode(const Weights& weights, const uint8_t* codes, Range range, float* levels) {
  if (weights.are_floats()) {
    std::memcpy(levels, codes + range.begin * sizeof(float), range.size() * sizeof(float));
    return;
  }
  const int bits = weights.bits;
  for (int64_t place = range.begin * bits; place < range.end * bits; place += bits) {
    // The second byte is the first again, unless the code reaches into it.
    const int pair = codes[place / 8] | codes[(place + bits - 1) / 8] << 8;
    const int code = pair >> place % 8 & ((1 << bits) - 1);
    *levels++ = static_cast<float>(weights.first + weights.spacing * code);
  }
}

}  // namespace mxops::engine
