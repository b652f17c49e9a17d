// Maxima and averages of windows.
#include <cstring>

#include "engine/steps/stage.h"

namespace mxops::engine {
namespace {

constexpr int64_t kPartChannels = int64_t{kPanelVectors} * kMostLanes;
constexpr int64_t kSpanPixels = 32;

class Pooling : public Stage {
 public:
  explicit Pooling(const Setting& setting)
      : Stage(setting),
        input_(setting.layouts[setting.step.tensor]),
        windows_(setting.step.windows),
        is_maximum_(setting.step.source == Source::kMaximum),
        counts_padding_(setting.step.flag) {
    for (const int axis : {0, 1}) {
      if (windows_[axis].kernel == 0) windows_[axis] = {input_.extent[axis]};
    }
    size_.parts = divide_up(channels_, kPartChannels);
    size_.scratch = (kSpanPixels + 1) * kPartChannels * int64_t{sizeof(float)};
    size_.cycles *= 1 + static_cast<double>(windows_[0].kernel * windows_[1].kernel) / 4;
  }

  void run(const Job& job, Worker& worker) const override {
    auto* values = reinterpret_cast<float*>(worker.scratch);
    for_each_span(job.rows, extent_[1], kSpanPixels, [&](const Span& span) {
      const Range rows = inside(0, span.row);
      for (int64_t part = job.parts.begin; part < job.parts.end; ++part) {
        const Range channels{part * kPartChannels, std::min(channels_, (part + 1) * kPartChannels)};
        for (int64_t i = 0, count = 0; i < span.count; i += count) {
          const Range columns = inside(1, span.column + i);
          const Window& window = windows_[1];
          const int64_t alike = columns.size() == window.kernel
                                    ? (input_.extent[1] - columns.end) / window.stride
                                    : 0;
          count = std::min(1 + alike, span.count - i);
          const uint8_t* corner = worker.at(input_.place, span.image, rows.begin, columns.begin) +
                                  bytes_of(input_.place.storage, channels.begin);
          pool({corner,
                &input_.place,
                &input_.zero[channels.begin],
                {rows.size(), columns.size()},
                count,
                window.stride},
               channels.size(), values + i * channels.size());
        }
        finish(chain_, worker, span, channels, values, channels.size());
      }
    });
  }

 protected:
  [[nodiscard]] Range inside(int axis, int64_t place) const {
    const int64_t first = windows_[axis].start(place);
    return {std::max<int64_t>(first, 0),
            std::min(first + windows_[axis].kernel, input_.extent[axis])};
  }

  const Layout& input_;
  Axes<Window> windows_;

 private:
  void pool(const Patch& patch, int64_t channels, float* results) const {
    if (is_maximum_) {
      largest_in(patch, channels, results);
      return;
    }
    const int64_t count = counts_padding_ ? windows_[0].kernel * windows_[1].kernel
                                          : patch.extent[0] * patch.extent[1];
    sum_over(patch, channels, static_cast<float>(count), results);
  }

  bool is_maximum_;
  bool counts_padding_;
};

// The layer before it never writes its whole output: a thread holds a band of rows, in its cache.
class BandPooling final : public Pooling {
 public:
  BandPooling(const Setting& setting, std::unique_ptr<Stage> maker)
      : Pooling(setting), maker_(std::move(maker)), pooled_parts_(size_.parts) {
    const Size& made = maker_->size();
    band_at_ = round_up(std::max(size_.scratch, made.scratch), kLineBytes);
    const int64_t rows =
        windows_[0].kernel + kRowsAtOnce * windows_[0].stride + 2 * made.row_height;
    size_.scratch =
        band_at_ + size_of(std::min(rows, input_.extent[0]), input_.place.row) + kOverRead;
    size_.cycles += made.cycles;
    size_.parts = 1;
    size_.least_rows = kRowsAtOnce;
  }

  [[nodiscard]] Bytes weights(Range /*parts*/) const override {
    return maker_->weights({0, maker_->size().parts});
  }

  void run(const Job& job, Worker& worker) const override {
    const Size& made = maker_->size();
    uint8_t* band = worker.scratch + band_at_;
    const int64_t row_bytes = input_.place.row;
    Range held;
    Bytes ahead = job.ahead;
    const int64_t end = aligned(job.rows.end);
    for (int64_t row = aligned(job.rows.begin); row < end;) {
      const int64_t image = row / size_.rows;
      const int64_t y = row % size_.rows;
      const int64_t count = std::min({kRowsAtOnce, end - row, size_.rows - y});
      const Range wanted = rows_for({y, y + count});
      const int64_t kept = y == 0 ? 0 : std::max<int64_t>(held.end - wanted.begin, 0);
      if (kept > 0)
        std::memmove(band, band + (wanted.begin - held.begin) * row_bytes, kept * row_bytes);
      held = wanted;
      worker.band_shift = band - worker.arena - held.begin * row_bytes;
      const auto counted = [&](int64_t first) {
        return image * made.rows + divide_up(first, made.row_height);
      };
      const Bytes share{ahead.data, ahead.size * count / (end - row)};
      if (kept < held.size()) {
        maker_->run({{counted(held.begin + kept), counted(held.end)}, {0, made.parts}, share},
                    worker);
      }
      Pooling::run({{row, row + count}, {0, pooled_parts_}, {}}, worker);
      ahead = {ahead.data + share.size, ahead.size - share.size};
      row += count;
    }
  }

 private:
  static constexpr int64_t kRowsAtOnce = 4;

  // So that no two jobs make the same row of tiles, where windows don't overlap.
  [[nodiscard]] int64_t aligned(int64_t row) const {
    const int64_t y = row % size_.rows;
    return row - y + std::min(round_up(y, maker_->size().row_height > 2 ? 2 : 1), size_.rows);
  }

  // The last rows are made even if no window has them, since the layer may write other tensors.
  [[nodiscard]] Range rows_for(Range pooled) const {
    const int64_t height = maker_->size().row_height;
    const int64_t end = pooled.end == size_.rows ? input_.extent[0] : inside(0, pooled.end - 1).end;
    return {inside(0, pooled.begin).begin / height * height,
            std::min(round_up(end, height), input_.extent[0])};
  }

  std::unique_ptr<Stage> maker_;
  int64_t pooled_parts_;
  int64_t band_at_;
};

}  // namespace

std::unique_ptr<Stage> make_pooling(const Setting& setting, std::unique_ptr<Stage> maker) {
  if (maker) return std::make_unique<BandPooling>(setting, std::move(maker));
  return std::make_unique<Pooling>(setting);
}

}  // namespace mxops::engine
