// Running a layer: choosing its product, and sharing the work between threads.
#pragma once

#include <atomic>

#include "packed/depthwise.h"
#include "packed/finish.h"
#include "packed/sums.h"

namespace mxops::packed {

// A job is a run of pixels with a tile of filters.
struct Jobs {
  Jobs(const Layer& layer, int64_t images, int tile_pixels, int threads)
      : pixels(images * layer.output_pixels()),
        tiles_of_group(divide_up(layer.filters, kTileFilters)),
        tiles(layer.groups * tiles_of_group),
        by_filters((tiles % threads == 0 || tiles >= int64_t{4} * threads) &&
                   prefers_filters(layer, pixels)) {
    const int64_t whole_tiles = divide_up(pixels, tile_pixels);
    const int64_t fewest = divide_up(whole_tiles, kMostPixels / tile_pixels);
    const int64_t wanted = by_filters ? fewest : divide_up(fewest, threads) * threads;
    runs = std::min(wanted, whole_tiles);
    grain = tile_pixels;
  }

  // Threads share out the larger side, so that each reads little of it. They don't share the
  // cache lines of a short row of output.
  static bool prefers_filters(const Layer& layer, int64_t pixels) {
    if (layer.output.form == Form::kChannelsFirst && pixels <= kMostPixels) return true;
    const int64_t bits = layer.all_filters() * layer.taps() * layer.weights.bits;
    return !layer.is_depthwise && bits > pixels * kFloatBits;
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

// A thread does its own stretch of the jobs, whose data is near it, and then helps the others:
// cores that share their units with other work run at very different speeds.
class Queue {
 public:
  Queue(int64_t jobs, int threads) : count_(std::min(threads, kMostStretches)) {
    for (int i = 0; i < count_; ++i) {
      stretches_[i].next.store(jobs * i / count_, std::memory_order_relaxed);
      stretches_[i].end = jobs * (i + 1) / count_;
    }
  }

  template <class Body>
  void drain(int64_t thread, Body body) {
    for (int i = 0; i < count_; ++i) {
      Stretch& stretch = stretches_[(thread + i) % count_];
      while (stretch.next.load(std::memory_order_relaxed) < stretch.end) {
        const int64_t job = stretch.next.fetch_add(1, std::memory_order_relaxed);
        if (job < stretch.end) body(job);
      }
    }
  }

 private:
  static constexpr int kMostStretches = 64;

  struct alignas(kLineBytes) Stretch {
    std::atomic<int64_t> next;
    int64_t end;
  };

  std::array<Stretch, kMostStretches> stretches_;
  int count_;
};

template <class Method>
[[gnu::noinline]] void run_jobs(const Layer& layer, const Arrays& arrays, const Staging& staging,
                                const Jobs& jobs, Queue& queue, int64_t thread) {
  Windows windows;
  RunSums sums;
  Method summer(layer, staging, windows, sums);
  queue.drain(thread, [&](int64_t job) {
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
  });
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
  Queue queue(jobs.runs * jobs.tiles, threads);
  parallel_for(threads, 1, threads, [&](int64_t thread, int64_t /*end*/) {
    run_jobs<Method>(layer, arrays, staging, jobs, queue, thread);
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
