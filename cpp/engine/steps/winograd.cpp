// Layers that multiply the transforms of tiles.
#include "engine/steps/layer.h"

namespace mxops::engine {
namespace {

// Its rows are those of tiles with that many pixels to a side.
template <int Side>
class Winograd final : public Layer {
 public:
  Winograd(const Setting& setting, const Method& method, std::shared_ptr<const Packing> packing)
      : Layer(setting, method, std::move(packing)),
        position_bytes_(round_up(input_.pixel * Side / 2, kLineBytes)),
        tile_bytes_(kPositions * position_bytes_ + kLineBytes) {
    bind_panels(0, position_bytes_);
    size_.rows = divide_up(extent_[0], Side);
    size_.row_height = Side;
    size_.scratch = kSumsBytes + Side * kTileRowBytes + kChunkTiles * tile_bytes_;
  }

  void run(const Job& job, Worker& worker) const override {
    const int64_t columns = divide_up(extent_[1], Side);
    fetch_input(job, worker);
    Ahead ahead = pace(job, divide_up(job.rows.size() * columns, kPixelsPerFetch), kLineBytes);
    uint8_t* rows = worker.scratch + kSumsBytes;
    uint8_t* tiles = rows + Side * kTileRowBytes;
    uint8_t* next = tiles;
    const auto transform = [&](const Span& span, int64_t count, const uint8_t** corners) {
      spread(corner(worker, span.image, Side * span.row, Side * span.column),
             {next, count, tile_bytes_, position_bytes_});
      for (int64_t i = 0; i < count; ++i, next += tile_bytes_) corners[i] = next;
    };
    const int64_t wanted = panels_[0].vectors > 2 ? 12 : kChunkTiles;  // Whole tiles of a kernel.
    for_each_chunk(job.rows, columns, wanted, kChunkTiles, transform, [&](const Chunk& chunk) {
      for (int64_t part = job.parts.begin; part < job.parts.end; ++part) {
        sum_up(&panels_[part * kPositions], chunk, worker.scratch, rows, ahead);
        finish_rows(chunk, filters_of(part), rows, worker);
      }
      next = tiles;
    });
  }

 private:
  static constexpr int64_t kPositions = positions_of(Side);
  // An odd number of lines apart, positions fall into different sets of the cache.
  static constexpr int64_t kPositionBytes = kChunkTiles * kSumsPitch + kLineBytes;
  static constexpr int64_t kSumsBytes = Side == 2 ? 0 : kPositions * kPositionBytes;

  void spread(const uint8_t* corner, const Tiles& tiles) const {
    if constexpr (Side == 2) {
      spread_small_tiles(corner, input_, 2 * top_, tiles);
    } else {
      spread_large_tiles(corner, input_, tiles);
    }
  }

  void sum_up(const Panel* panel, const Chunk& chunk, uint8_t* sums, uint8_t* rows,
              Ahead& ahead) const {
    if constexpr (Side == 2) {
      multiply_small_tiles(panel, chunk.corners.data(), chunk.count, rows, ahead);
    } else {
      for (int64_t i = 0; i < kPositions; ++i) {
        multiply(panel[i], chunk.corners.data(), chunk.count, sums_at(sums + i * kPositionBytes),
                 ahead);
      }
      join_large_tiles(sums, kPositionBytes, chunk.count, panel->vectors, rows);
    }
  }

  void finish_rows(const Chunk& chunk, Range filters, const uint8_t* rows,
                   const Worker& worker) const {
    for (const auto& [tiles, first] : chunk) {
      const int64_t row = Side * tiles.row;
      const int64_t column = Side * tiles.column;
      const int64_t count = std::min(Side * tiles.count, extent_[1] - column);
      for (int64_t y = 0; y < std::min<int64_t>(Side, extent_[0] - row); ++y) {
        const auto* sums = reinterpret_cast<const uint32_t*>(rows + y * kTileRowBytes);
        finish(chain_, worker, {tiles.image, row + y, column, count}, filters,
               sums + Side * first * pitch_, pitch_);
      }
    }
  }

  int64_t position_bytes_;
  int64_t tile_bytes_;
};

}  // namespace

std::unique_ptr<Stage> make_winograd(const Setting& setting, const Method& method,
                                     std::shared_ptr<const Packing> packing) {
  if (method.winograd == 2)
    return std::make_unique<Winograd<2>>(setting, method, std::move(packing));
  return std::make_unique<Winograd<4>>(setting, method, std::move(packing));
}

}  // namespace mxops::engine
