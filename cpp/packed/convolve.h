// Running a layer: choosing its product, and sharing the work between threads.
#pragma once

#include "packed/depthwise.h"
#include "packed/finish.h"
#include "packed/sums.h"

namespace mxops::packed {

// A job is a run of pixels with a tile of filters. Each thread takes a stretch of the jobs.
struct Jobs {
  Jobs(const Layer& layer, int64_t images, int tile_pixels, int threads)
      : pixels(images * layer.output_pixels()),
        tiles_of_group(divide_up(layer.filters, kTileFilters)),
        tiles(layer.groups * tiles_of_group),
        // Threads share out the larger side, so that each reads little of it.
        by_filters(!layer.is_depthwise &&
                   layer.all_filters() * layer.taps() * layer.weights.bits > pixels * kFloatBits &&
                   (tiles % threads == 0 || tiles >= int64_t{4} * threads)) {
    const int64_t whole_tiles = divide_up(pixels, tile_pixels);
    const int64_t fewest = divide_up(whole_tiles, kMostPixels / tile_pixels);
    const int64_t wanted = by_filters ? fewest : divide_up(fewest, threads) * threads;
    runs = std::min(wanted, whole_tiles);
    grain = tile_pixels;
  }

  [[nodiscard]] int64_t start_of(int64_t run) const {
    return std::min(pixels, divide_up(pixels, grain) * run / runs * grain);
  }

  int64_t pixels;
  int64_t tiles_of_group;
  int64_t tiles;
  bool by_filters;
  int64_t runs;
  int64_t grain;
};

template <class Method>
[[gnu::noinline]] void run_jobs(const Layer& layer, const Arrays& arrays, const Staging& staging,
                                const Jobs& jobs, int64_t begin, int64_t end) {
  Windows windows;
  RunSums sums;
  Method summer(layer, staging, windows, sums);
  for (int64_t job = begin; job < end; ++job) {
    const int64_t run = jobs.by_filters ? job % jobs.runs : job / jobs.tiles;
    const int64_t tile = jobs.by_filters ? job / jobs.runs : job % jobs.tiles;
    if (const int64_t first = jobs.start_of(run); first != windows.first) {
      const auto count = static_cast<int>(jobs.start_of(run + 1) - first);
      windows.locate(layer, staging, arrays.staged, first, count);
    }
    const int64_t group = tile / jobs.tiles_of_group;
    const int64_t filter = tile % jobs.tiles_of_group * kTileFilters;
    const int64_t among_all = group * layer.filters + filter;
    summer.sum(arrays.weights, group, filter, lines_to_finish(layer, arrays, windows, among_all));
    const auto count = static_cast<int>(std::min<int64_t>(kTileFilters, layer.filters - filter));
    finish(layer, arrays, windows, sums, among_all, count);
  }
}

inline void stage(const Layer& layer, const Arrays& arrays, const Staging& staging, int threads) {
  const Stager stager(layer, arrays, staging);
  parallel_for(arrays.images * layer.rows.padded(), 1, threads, [=](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) stager.stage_row(row);
  });
}

template <class Method>
void convolve_by(const Layer& layer, const Arrays& arrays, int threads) {
  const Staging staging(layer, Method::kChannels);
  stage(layer, arrays, staging, threads);
  const Jobs jobs(layer, arrays.images, Method::kPixels, threads);
  parallel_for(jobs.runs * jobs.tiles, 1, threads, [&](int64_t begin, int64_t end) {
    run_jobs<Method>(layer, arrays, staging, jobs, begin, end);
  });
}

inline auto convolution_for(const Layer& layer) {
  if (layer.input.quantizer.is_float()) return convolve_by<Summer<FloatProduct>>;
  if (layer.is_depthwise) return convolve_by<DepthwiseSummer>;
  // A stored word must not hold channels of two taps.
  const bool has_planes = layer.channels % kWordBits == 0 || layer.taps() == 1;
  if (has_planes && layer.weights.bits * layer.input.quantizer.bits <= kMostPlanePairs) {
    return layer.weights.is_odd() ? convolve_by<Summer<PlaneProduct<true>>>
                                  : convolve_by<Summer<PlaneProduct<false>>>;
  }
  const bool fits_shorts = ShortProduct::most_steps(layer) >= kByteBits;
  return fits_shorts ? convolve_by<Summer<ShortProduct>> : convolve_by<Summer<ByteProduct>>;
}

}  // namespace mxops::packed
