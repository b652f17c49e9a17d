// A run of output pixels, and where their windows lie among the staged words.
#pragma once

#include "packed/staging.h"

namespace mxops::packed {

// The weights are read once for each run, and its sums stay near the first-level cache.
constexpr int kMostPixels = 224;

// A value for each filter of a tile.
using Tile = std::array<Words, kTileVectors>;

// Rows of bytes to ask for, a few at a time, so that they arrive while the products are computed.
struct Lines {
  const void* first = nullptr;
  int64_t rows = 0;
  int64_t pitch = 0;
  int64_t row_bytes = 0;
  int64_t done = 0;

  void prefetch(int64_t count) {
    for (const int64_t end = std::min(rows, done + count); done < end; ++done) {
      for (int64_t i = 0; i < row_bytes; i += kLineBytes) prefetch_ahead(first, done * pitch + i);
    }
  }
};

struct Windows {
  struct Place {
    int pixel;
    int64_t y;
    int64_t x;
  };

  int64_t first = -1;  // Pixels are counted through all rows and images.
  int count = 0;
  int at_border = 0;
  std::array<const Word*, kMostPixels + kByteBits> corners;  // The last fills up the last tile.
  std::array<Place, kMostPixels> border;                     // Those that touch the padding.
  std::array<const Word*, kMostPixels> totals;  // Their corners among the sums of codes.

  void locate(const Layer& layer, const Staging& staging, const Word* staged, int64_t from,
              int pixels) {
    first = from;
    count = pixels;
    at_border = 0;
    const Axis rows = layer.rows;
    const Axis columns = layer.columns;
    const int64_t pitch = columns.stride * staging.column_pitch;
    const bool minds_border = layer.padding_level != layer.input.quantizer.offset;
    int64_t image = from / layer.output_pixels();
    int64_t y = from / columns.output % rows.output;
    for (int64_t pixel = 0, start = from % columns.output; pixel < pixels; start = 0) {
      const Word* row = staged + (image * rows.padded() + y * rows.stride) * staging.row_pitch;
      const int64_t end = std::min(columns.output, start + pixels - pixel);
      const int64_t base = pixel - start;
      for (int64_t x = start; x < end; ++x) corners[base + x] = row + x * pitch;
      for (int64_t x = start; staging.has_totals && x < end; ++x) {
        totals[base + x] = row + staging.plane_pitch + x * columns.stride;
      }
      for (int64_t x = start; minds_border && x < end; ++x) {
        if (rows.touches_padding(y) || columns.touches_padding(x)) {
          border[at_border++] = {static_cast<int>(base + x), y, x};
        }
      }
      pixel = base + end;
      if (++y == rows.output) {
        y = 0;
        ++image;
      }
    }
    std::fill_n(&corners[pixels], kByteBits, corners[pixels - 1]);
  }

  // The sum of a group's codes in a window.
  [[nodiscard]] Word total(const Layer& layer, const Staging& staging, int pixel,
                           int64_t group) const {
    const Word* row = totals[pixel] + group * layer.columns.padded();
    Word sum = 0;
    for (int64_t y = 0; y < layer.rows.kernel; ++y) {
      for (int64_t x = 0; x < layer.columns.kernel; ++x) {
        sum += row[y * layer.rows.dilation * staging.row_pitch + x * layer.columns.dilation];
      }
    }
    return sum;
  }
};

// What a run gives for a tile's filters: at each pixel, `of_pixel + common`.
struct RunSums {
  std::array<Tile, kMostPixels + kWidth + kByteBits> of_pixel;  // Tiles may reach beyond a run.
  Tile common;
};

inline void add_to(Tile& total, const Tile& term, Word factor) {
  total = {total[0] + term[0] * factor, total[1] + term[1] * factor};
}

// Padding is staged as the code 0. Where a tap with these levels falls on it, this adds the rest.
inline void add_at_padding(const Layer& layer, const Windows& windows, int64_t y, int64_t x,
                           const Tile& levels, RunSums& sums) {
  const Axis rows = layer.rows;
  const Axis columns = layer.columns;
  Tile term{};
  add_to(term, levels, layer.padding_level - layer.input.quantizer.offset);
  for (int i = 0, count = windows.at_border; i < count; ++i) {
    const Windows::Place& place = windows.border[i];
    if (rows.is_padding(place.y, y) || columns.is_padding(place.x, x)) {
      add_to(sums.of_pixel[place.pixel], term, 1);
    }
  }
}

}  // namespace mxops::packed
