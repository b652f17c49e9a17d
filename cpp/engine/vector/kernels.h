// What is built anew for each instruction set. The rest of the engine sees only this.
#pragma once

#include "engine/program.h"

namespace mxops::engine {

struct Abilities {
  int lanes;         // Of 32 bits.
  bool has_pairs;    // Multiplies bytes, and adds neighbours in 16 bits that may saturate.
  bool has_dot;      // Adds four products of bytes exactly.
  bool counts_bits;  // In one instruction.
  bool is_halved;    // It multiplies a vector in two turns, as Zen 4 does with AVX-512.
};

Abilities abilities();

// Whether it has AMX, and the system lets this process use it.
bool has_tiles();

constexpr int kPanelVectors = 4;
constexpr int kMostLanes = 16;
// Values pass from a source to its chain in so many pixels at most.
constexpr int kChunkPixels = 64;
// Loads may read so many bytes beyond the last value that counts.
constexpr int64_t kOverRead = int64_t{kPanelVectors} * kLineBytes;

enum class Storage : uint8_t { kFloats, kBytes, kBits };

constexpr int64_t bytes_of(Storage storage, int64_t channels) {
  if (storage == Storage::kBits) return channels / 8;
  return storage == Storage::kFloats ? channels * 4 : channels;
}

// Where a tensor's first pixel lies in the arena, and the bytes to its neighbours.
struct Place {
  Storage storage = Storage::kFloats;
  bool is_band = false;  // Each thread holds some rows of it.
  int64_t offset = 0;
  int64_t image = 0;
  int64_t row = 0;
  int64_t pixel = 0;

  [[nodiscard]] int64_t offset_of(int64_t nth_image, int64_t y, int64_t x) const {
    return offset + nth_image * image + y * row + x * pixel;
  }
};

// Where some pixels lie.
struct Pixels {
  uint8_t* first;
  int64_t pitch;

  [[nodiscard]] uint8_t* at(int64_t pixel, int64_t byte) const {
    return first + pixel * pitch + byte;
  }
};

// What a thread works in.
struct Workspace {
  uint8_t* arena = nullptr;
  uint8_t* slots = nullptr;
  Pixels* cursors = nullptr;  // For each action of a chain.
  int64_t band_shift = 0;

  [[nodiscard]] uint8_t* at(const Place& place, int64_t image, int64_t row, int64_t column) const {
    return arena + (place.offset_of(image, row, column) + (place.is_band ? band_shift : 0));
  }
};

constexpr int kSlotBytes = 16 * kLineBytes;

// An instruction, with its tensor's place and its constants for each channel of the source.
struct Action {
  Operation operation = Operation::kRound;
  bool has_place = false;
  Place place;
  int64_t slot = 0;        // Slot 0 is for the functions, which work in memory.
  int64_t last_index = 0;  // Of a table.
  const float* first = nullptr;
  const float* second = nullptr;
  const int32_t* zero = nullptr;
  // The highest level that fits or, with two codes, the least value that takes the upper one.
  const float* limit = nullptr;
  int upper_code = 0;  // With two codes.
};

struct Chain {
  const Action* begin = nullptr;
  const Action* end = nullptr;
  bool takes_integers = false;
  // Its tensors have few channels and no gaps, so that a vector may run across pixels.
  bool is_flat = false;
  bool overwrites = false;  // What it reads, so that no value may go through it twice.
  int64_t channels = 0;     // That it writes.
  Axes<int64_t> spread{};
  Axes<int64_t> extent{};  // That it writes.
};

// Neighbours in a row of a source.
struct Span {
  int64_t image;
  int64_t row;
  int64_t column;
  int64_t count;
};

// Takes some channels of a span through the chain. Each pixel's values begin `pitch` after the
// last's.
void finish(const Chain& chain, const Workspace& space, const Span& span, Range channels,
            const void* values, int64_t pitch);

// A tensor's pixels from `corner` on.
struct Patch {
  const uint8_t* corner;
  const Place* place;
  const int32_t* zero;  // For bytes.
  Axes<int64_t> extent;
  int64_t count = 1;   // Of such patches,
  int64_t stride = 0;  // so many pixels apart.
};

// Both give levels, patch after patch, and write on to the end of a vector.
void largest_in(const Patch& patch, int64_t channels, float* results);
void sum_over(const Patch& patch, int64_t channels, float divisor, float* results);

bool has_nan(const float* values, int64_t count);

constexpr int64_t kWordBytes = 4;

// How a word of the input meets a vector of weights.
enum class Product : uint8_t {
  kWidened,     // Four bytes, in 16 bits each.
  kQuads,       // Four bytes. Without `has_dot`, the weights must be too small to saturate.
  kPairs,       // Two signed numbers of 16 bits.
  kLanes,       // A byte for each lane: depthwise.
  kBits,        // A pair of words of 32 bits, with weights of -1 and +1.
  kTiles,       // 64 bytes.
  kFloat,       // One float.
  kFloatLanes,  // A float for each lane: depthwise.
};

// Up to four vectors of filters. For each word of a window, it holds each vector's weights.
struct Panel {
  Product product = Product::kQuads;
  int vectors = 0;
  const Range* runs = nullptr;       // Of the words that count. An empty one ends the list.
  const int32_t* offsets = nullptr;  // Of each word, from the window's corner.
  const uint8_t* weights = nullptr;
  const int32_t* start = nullptr;  // What the sums begin with.
  int upper_code = 0;              // With bits.
  int64_t to_count = 0;            // With bits: from the corner to what `Pairing` has counted.
  // With these, whole sums are written as floats, as after the operation `kScale`.
  const float* scale = nullptr;
  const float* bias = nullptr;
  const float* limit = nullptr;  // With this too, as bits that tell which of those reach it.
};

// What is to be in the cache next. A kernel asks for it bit by bit, `step` bytes at each word.
struct Ahead {
  uintptr_t address = 0;
  int64_t step = 0;
  uintptr_t last = 0;

  // Asking for a page that does not exist is slow, each time.
  void move_to(uintptr_t next) {
    address = std::min(next, last);
    if (next > last) step = 0;
  }
};

// It writes the panel's vectors for each pixel.
void multiply(const Panel& panel, const uint8_t* const* corners, int64_t count, Pixels sums,
              Ahead& ahead);

constexpr int64_t kWordBits = 8 * kWordBytes;
constexpr int64_t kPairBytes = 2 * kWordBytes;

// Of a group's channels. An odd word gets zeros for its partner, as do its weights.
constexpr int64_t bytes_in_pairs(int64_t channels) { return round_up(channels / 8, kPairBytes); }

// The second word of each pair comes to tell where it differed from the first. `counts` gets the
// bits of each new word, times a factor. It writes on to the end of a vector.
void pair_up(const uint8_t* words, int64_t bytes, int factor, uint8_t* pairs, uint8_t* counts);

constexpr int kNeighboursAtOnce = 4;

// Replaces the pair at each stride by the sum of those at these offsets from it. It goes on for up
// to `kNeighboursAtOnce` strides or vectors.
void add_neighbours(uint8_t* counts, int64_t bytes, int64_t stride,
                    const std::vector<int64_t>& offsets);

constexpr int kTilePixels = 16;

// For one or two runs of 16 pixels, which lie `stride` bytes apart.
void multiply_tiles(const Panel& panel, const uint8_t* const* corners, int64_t count,
                    int64_t stride, uint8_t* sums, Ahead& ahead);
// A thread calls these before and after.
void claim_tiles();
void release_tiles();

// Winograd's F(2x2, 3x3) works on bytes, and F(4x4, 3x3) on 16 bits. `side` is that of the results.
constexpr int positions_of(int side) { return (side + 2) * (side + 2); }
// The only one that sees a constant input.
constexpr int sum_position(int side) { return side + 3; }

constexpr int64_t kChunkTiles = 16;
// Between the rows of their sums. An odd number of pixels spreads them over the sets of the cache.
constexpr int64_t kTileRowBytes = (4 * kChunkTiles + 1) * kPanelVectors * kLineBytes;

// Where the channels of each position of some tiles go.
struct Tiles {
  uint8_t* first;
  int64_t count;
  int64_t tile_pitch;
  int64_t position_pitch;
};

// From squares of 4x4 pixels, side by side from `corner` on. All but the sum's position get `lift`
// added.
void spread_small_tiles(const uint8_t* corner, const Place& place, int lift, const Tiles& tiles);
// Takes those tiles through a panel for each position, to the sums of two rows of pixels.
void multiply_small_tiles(const Panel* positions, const uint8_t* const* tiles, int64_t count,
                          uint8_t* rows, Ahead& ahead);

// The same for 6x6 pixels, whose positions go through `multiply`. Sums are exact below this.
constexpr int64_t kLargeTileSums = int64_t{1} << 25;
void spread_large_tiles(const uint8_t* corner, const Place& place, const Tiles& tiles);
void join_large_tiles(const uint8_t* positions, int64_t pitch, int64_t count, int vectors,
                      uint8_t* rows);

}  // namespace mxops::engine
