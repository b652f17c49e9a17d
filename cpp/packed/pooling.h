// Max pooling of floats or codes that have their channels last.
#pragma once

#include "packed/layer.h"

namespace mxops::packed {

struct Pooling {
  Axis rows;
  Axis columns;
  bool to_channels_first = false;
};

// The part of an axis that a window covers. It is never empty.
struct Span {
  Span(const Axis& axis, int64_t window)
      : begin(std::max<int64_t>(0, axis.source(window, 0))),
        size(std::min(axis.input, axis.source(window, axis.kernel)) - begin) {}

  int64_t begin;
  int64_t size;
};

template <class T>
Vec<T> largest(const T* corner, Span ys, int64_t row_pitch, Span xs, int64_t pitch, int lanes) {
  Vec<T> top = load<T>(corner, lanes);
  for (int64_t y = 0; y < ys.size; ++y) {
    for (int64_t x = 0; x < xs.size; ++x) {
      const Vec<T> next = load<T>(corner + y * row_pitch + x * pitch, lanes);
      top = top > next ? top : next;
    }
  }
  return top;
}

template <class T>
void pool(const Pooling& pooling, int64_t images, int64_t channels, const T* from, T* to,
          int threads) {
  const Axis rows = pooling.rows;
  const Axis columns = pooling.columns;
  const int64_t pixels = rows.output * columns.output;
  const int64_t row_pitch = columns.input * channels;
  parallel_for(images * rows.output, 1, threads, [=](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const Span ys(rows, row % rows.output);
      const T* top_row = from + (row / rows.output * rows.input + ys.begin) * row_pitch;
      for (int64_t column = 0; column < columns.output; ++column) {
        const Span xs(columns, column);
        const int64_t pixel = row * columns.output + column;
        for_each_vector<T>(0, channels, [&](int64_t channel, int lanes) {
          const T* corner = top_row + xs.begin * channels + channel;
          const Vec<T> top = largest(corner, ys, row_pitch, xs, channels, lanes);
          if (!pooling.to_channels_first) return store(to + pixel * channels + channel, top, lanes);
          T* first = to + (pixel / pixels * channels + channel) * pixels + pixel % pixels;
          for (int lane = 0; lane < lanes; ++lane) first[lane * pixels] = top[lane];
        });
      }
    }
  });
}

}  // namespace mxops::packed
