// Products on AMX. Tiles 0 to 3 hold sums, 4 and 5 codes, and 6 and 7 weights.
#include "engine/vector/kernels.h"

#ifdef __AMX_INT8__
#include <immintrin.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace mxops::engine {

#ifdef __AMX_INT8__
namespace {

constexpr int64_t kTileBytes = int64_t{kTilePixels} * kLineBytes;
constexpr int64_t kSumsBytes = int64_t{kPanelVectors} * kLineBytes;

struct alignas(kLineBytes) Configuration {
  std::array<uint8_t, 16> palette{1};
  std::array<uint16_t, 16> row_bytes{64, 64, 64, 64, 64, 64, 64, 64};
  std::array<uint8_t, 16> rows{16, 16, 16, 16, 16, 16, 16, 16};
};

// GCC does not know that the intrinsics touch memory.
void fence() { asm volatile("" ::: "memory"); }

template <bool TwoRuns, bool TwoVectors>
void multiply_square(const Panel& panel, int64_t vector, const uint8_t* const* corners,
                     int64_t stride, uint8_t* sums, Ahead& ahead) {
  const int32_t* start = panel.start + vector * kMostLanes;
  const uint8_t* first = corners[0];
  const uint8_t* second = corners[TwoRuns ? 1 : 0];
  _tile_loadd(0, start, 0);
  if (TwoVectors) _tile_loadd(1, start + kMostLanes, 0);
  if (TwoRuns) _tile_loadd(2, start, 0);
  if (TwoRuns && TwoVectors) _tile_loadd(3, start + kMostLanes, 0);
  const uint8_t* weights = panel.weights + vector * kTileBytes;
  for (int64_t word = 0; word < panel.runs->end; ++word, weights += panel.vectors * kTileBytes) {
    const int32_t offset = panel.offsets[word];
    _tile_loadd(4, first + offset, stride);
    _tile_stream_loadd(6, weights, kLineBytes);
    _tile_dpbusd(0, 4, 6);
    if (TwoVectors) _tile_stream_loadd(7, weights + kTileBytes, kLineBytes);
    if (TwoVectors) _tile_dpbusd(1, 4, 7);
    if (TwoRuns) _tile_loadd(5, second + offset, stride);
    if (TwoRuns) _tile_dpbusd(2, 5, 6);
    if (TwoRuns && TwoVectors) _tile_dpbusd(3, 5, 7);
    for (int64_t line = 0; line < ahead.step; line += kLineBytes) {
      // NOLINTNEXTLINE(performance-no-int-to-ptr): it may run beyond any array
      __builtin_prefetch(reinterpret_cast<const void*>(ahead.address + line), 0, 2);
    }
    ahead.address += ahead.step;
  }
  sums += vector * kLineBytes;
  _tile_stored(0, sums, kSumsBytes);
  if (TwoVectors) _tile_stored(1, sums + kLineBytes, kSumsBytes);
  sums += kTilePixels * kSumsBytes;
  if (TwoRuns) _tile_stored(2, sums, kSumsBytes);
  if (TwoRuns && TwoVectors) _tile_stored(3, sums + kLineBytes, kSumsBytes);
}

}  // namespace

bool has_tiles() {
  constexpr int kAskPermission = 0x1023;
  constexpr int kTileData = 18;
  static const bool kIsAllowed = syscall(SYS_arch_prctl, kAskPermission, kTileData) == 0;
  return kIsAllowed;
}

void claim_tiles() {
  static constexpr Configuration kConfiguration;
  asm volatile("ldtilecfg %0" ::"m"(kConfiguration));
}

void release_tiles() { _tile_release(); }

// NOLINTBEGIN(misc-const-correctness): it cannot see through the table
void multiply_tiles(const Panel& panel, const uint8_t* const* corners, int64_t count,
                    int64_t stride, uint8_t* sums, Ahead& ahead) {
  constexpr std::array kSquares{multiply_square<false, false>, multiply_square<false, true>,
                                multiply_square<true, false>, multiply_square<true, true>};
  fence();
  for (int64_t vector = 0; vector < panel.vectors; vector += 2) {
    const int64_t variant = 2 * (count - 1) + (vector + 1 < panel.vectors ? 1 : 0);
    kSquares[variant](panel, vector, corners, stride, sums, ahead);
  }
  fence();
  ahead.move_to(ahead.address);
}
// NOLINTEND(misc-const-correctness)
#else
bool has_tiles() { return false; }
void claim_tiles() {}
void release_tiles() {}
void multiply_tiles(const Panel& /*panel*/, const uint8_t* const* /*corners*/, int64_t /*count*/,
                    int64_t /*stride*/, uint8_t* /*sums*/, Ahead& /*ahead*/) {
  refuse("this build has no AMX");
}
#endif

}  // namespace mxops::engine
