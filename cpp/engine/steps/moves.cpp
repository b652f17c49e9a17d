// The steps that only move values: in, out, and from one tensor to a chain.
#include <cstring>

#include "engine/steps/stage.h"

namespace mxops::engine {
namespace {

constexpr int64_t kPartChannels = int64_t{kPanelVectors} * kMostLanes;
constexpr int64_t kChunkValues = kChunkPixels * kPartChannels;
constexpr int64_t kFloatsAhead = 256;

using Quad [[gnu::vector_size(16)]] = float;

Quad quad_at(const float* from) {
  Quad quad;
  std::memcpy(&quad, from, sizeof quad);
  return quad;
}

void put(float* to, Quad quad) { std::memcpy(to, &quad, sizeof quad); }

std::array<Quad, 4> zip(const std::array<Quad, 4>& v) {
  const auto half = [](Quad a, Quad b, int i) { return Quad{a[i], b[i], a[i + 1], b[i + 1]}; };
  return {half(v[0], v[2], 0), half(v[0], v[2], 2), half(v[1], v[3], 0), half(v[1], v[3], 2)};
}

// Four planes of `count` pixels at a time. With fewer, it writes on into the next pixel, which has
// yet to be written.
[[gnu::flatten]] void to_pixels(const float* planes, int64_t pitch, int64_t channels, int64_t count,
                                float* pixels) {
  for (int64_t next = 0; next < channels; next += 4) {
    const int64_t first = std::max<int64_t>(0, std::min(next, channels - 4));
    const auto plane = [&](int64_t i) {
      return planes + std::min(first + i, channels - 1) * pitch;
    };
    const std::array from{plane(0), plane(1), plane(2), plane(3)};
    int64_t x = 0;
    for (; x + 4 <= count; x += 4) {
      __builtin_prefetch(from[x / 4 % 4] + x + kFloatsAhead);
      const auto quads = zip(zip({quad_at(from[0] + x), quad_at(from[1] + x), quad_at(from[2] + x),
                                  quad_at(from[3] + x)}));
#pragma GCC unroll 4
      for (int64_t i = 0; i < 4; ++i) put(pixels + (x + i) * channels + first, quads[i]);
    }
    for (; x < count; ++x)
      put(pixels + x * channels + first, Quad{from[0][x], from[1][x], from[2][x], from[3][x]});
  }
}

// The reverse. It reads on beyond a pixel's last channel.
[[gnu::flatten]] void to_planes(const float* pixels, int64_t channels, int64_t count, float* planes,
                                int64_t pitch) {
  for (int64_t first = 0; first < channels; first += 4) {
    const int64_t taken = std::min<int64_t>(4, channels - first);
    const auto at = [&](int64_t x) { return quad_at(pixels + x * channels + first); };
    int64_t x = 0;
    for (; x + 4 <= count; x += 4) {
      const auto quads = zip(zip({at(x), at(x + 1), at(x + 2), at(x + 3)}));
#pragma GCC unroll 4
      for (int64_t i = 0; i < 4; ++i) {
        if (i < taken) put(planes + (first + i) * pitch + x, quads[i]);
      }
    }
    for (; x < count; ++x) {
      for (int64_t i = first; i < first + taken; ++i)
        planes[i * pitch + x] = pixels[x * channels + i];
    }
  }
}

float level_at(const Layout& layout, const uint8_t* pixel, int64_t channel) {
  if (layout.place.storage == Storage::kFloats)
    return reinterpret_cast<const float*>(pixel)[channel];
  return static_cast<float>(pixel[channel] - layout.zero[channel]);
}

// A source that writes floats, pixel after pixel with no gaps.
class Gathering : public Stage {
 public:
  explicit Gathering(const Setting& setting) : Stage(setting) {
    size_.parts = divide_up(channels_, kPartChannels);
    size_.scratch = kChunkValues * int64_t{sizeof(float)} + kOverRead;
  }

  void run(const Job& job, Worker& worker) const final {
    auto* values = reinterpret_cast<float*>(worker.scratch);
    const int64_t most = kChunkValues / std::min(channels_, kPartChannels);
    for_each_span(job.rows, extent_[1], most, [&](const Span& span) {
      for (int64_t part = job.parts.begin; part < job.parts.end; ++part) {
        const Range channels{part * kPartChannels, std::min(channels_, (part + 1) * kPartChannels)};
        gather(worker, span, channels, values);
        finish(chain_, worker, span, channels, values, channels.size());
      }
    });
  }

 private:
  virtual void gather(const Worker& worker, const Span& span, Range channels,
                      float* values) const = 0;
};

class Input final : public Gathering {
 public:
  explicit Input(const Setting& setting) : Gathering(setting), step_(setting.step) {}

 private:
  void gather(const Worker& worker, const Span& span, Range channels,
              float* values) const override {
    const int64_t image = worker.first_image + span.image;
    const int64_t pixels = extent_[0] * extent_[1];
    const int64_t pixel = span.row * extent_[1] + span.column;
    const void* array = worker.arrays.inputs[step_.tensor];
    const int64_t count = channels.size();
    if (step_.form == Form::kPlanes && pixels > 1 && channels_ > 1) {
      const int64_t first = (image * channels_ + channels.begin) * pixels + pixel;
      to_pixels(static_cast<const float*>(array) + first, pixels, count, span.count, values);
    } else {
      const int64_t first = (image * pixels + pixel) * channels_ + channels.begin;
      const int64_t together = count == channels_ ? span.count : 1;
      for (int64_t i = 0; i < span.count; i += together) {
        copy(array, first + i * channels_, together * count, values + i * count);
      }
    }
    if (has_nan(values, span.count * count)) worker.arrays.has_nan[image] = true;
  }

  void copy(const void* array, int64_t first, int64_t count, float* values) const {
    if (step_.form != Form::kBytes) {
      std::copy_n(static_cast<const float*>(array) + first, count, values);
      return;
    }
    const uint8_t* codes = static_cast<const uint8_t*>(array) + first;
    const int mask = step_.mask;
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) values[i] = static_cast<float>(codes[i] & mask);
  }

  const Step& step_;
};

// Some channels of a tensor, in any order, with margins added or taken off.
class Pick final : public Gathering {
 public:
  explicit Pick(const Setting& setting)
      : Gathering(setting),
        step_(setting.step),
        input_(setting.layouts[step_.tensor]),
        picked_(setting.numbers.integers(step_.list, channels_, 0,
                                         setting.program.tensors[step_.tensor].channels - 1)),
        neighbours_(channels_, 1),
        fill_(setting.numbers.floats(step_.fill, 1)[0]) {
    for (int64_t i = channels_ - 2; i >= 0; --i) {
      if (picked_[i] + 1 == picked_[i + 1]) neighbours_[i] += neighbours_[i + 1];
    }
  }

 private:
  // Negative in a constant margin.
  [[nodiscard]] int64_t origin(int axis, int64_t place) const {
    const int64_t index = place - step_.windows[axis].before;
    const int64_t nearest = std::clamp<int64_t>(index, 0, input_.extent[axis] - 1);
    if (index == nearest || step_.margin == Margin::kEdge) return nearest;
    return step_.margin == Margin::kReflect ? 2 * nearest - index : -1;
  }

  void gather(const Worker& worker, const Span& span, Range channels,
              float* values) const override {
    const int64_t row = origin(0, span.row);
    for (int64_t i = 0; i < span.count; ++i, values += channels.size()) {
      const int64_t column = origin(1, span.column + i);
      if (row < 0 || column < 0) {
        std::fill_n(values, channels.size(), fill_);
        continue;
      }
      const uint8_t* pixel = worker.at(input_.place, span.image, row, column);
      for (int64_t k = channels.begin; k < channels.end;) {
        const int64_t count = std::min(neighbours_[k], channels.end - k);
        float* to = values + (k - channels.begin);
        if (count == 1) {
          *to = level_at(input_, pixel, picked_[k]);
        } else {
          const uint8_t* first = pixel + bytes_of(input_.place.storage, picked_[k]);
          sum_over({first, &input_.place, &input_.zero[picked_[k]], {1, 1}}, count, 1, to);
        }
        k += count;
      }
    }
  }

  const Step& step_;
  const Layout& input_;
  std::vector<int32_t> picked_;
  std::vector<int64_t> neighbours_;  // How many from each on lie side by side in the tensor.
  float fill_;
};

// By channel, row and column.
class Flatten final : public Gathering {
 public:
  explicit Flatten(const Setting& setting)
      : Gathering(setting), input_(setting.layouts[setting.step.tensor]) {}

 private:
  void gather(const Worker& worker, const Span& span, Range channels,
              float* values) const override {
    const auto [rows, columns] = input_.extent;
    int64_t channel = channels.begin / (rows * columns);
    int64_t row = channels.begin / columns % rows;
    int64_t column = channels.begin % columns;
    for (int64_t i = 0; i < channels.size(); ++i) {
      values[i] = level_at(input_, worker.at(input_.place, span.image, row, column), channel);
      if (++column < columns) continue;
      column = 0;
      if (++row < rows) continue;
      row = 0;
      ++channel;
    }
  }

  const Layout& input_;
};

// Rows of a table that stays packed. Like MXNet's Embedding, it takes the nearest row that exists.
class Rows final : public Gathering {
 public:
  explicit Rows(const Setting& setting)
      : Gathering(setting),
        step_(setting.step),
        input_(setting.layouts[step_.tensor].place),
        scales_(setting.numbers.floats(step_.list, step_.list.count)),
        table_(setting.numbers.codes(step_.weights, size_of(step_.groups, channels_))) {
    size_.cycles *= kMostLanes;
  }

 private:
  void gather(const Worker& worker, const Span& span, Range channels,
              float* values) const override {
    const auto* numbers =
        reinterpret_cast<const float*>(worker.at(input_, span.image, span.row, span.column));
    const auto last = static_cast<float>(step_.groups - 1);
    for (int64_t i = 0; i < span.count; ++i, values += channels.size()) {
      const auto row = static_cast<int64_t>(numbers[i] > 0 ? std::min(numbers[i], last) : 0);
      const int64_t first = row * channels_ + channels.begin;
      decode(step_.weights, table_.data, {first, first + channels.size()}, values);
      const float scale = scales_[row % step_.list.count];
      for (int64_t k = 0; k < channels.size(); ++k) values[k] *= scale;
    }
  }

  const Step& step_;
  Place input_;
  std::vector<float> scales_;
  Bytes table_;
};

class Output final : public Stage {
 public:
  explicit Output(const Setting& setting)
      : Stage(setting),
        input_(setting.layouts[setting.step.tensor].place),
        form_(setting.step.form),
        halves_(setting.program.tensors[setting.step.tensor].kind == Kind::kSigns) {}

  void run(const Job& job, Worker& worker) const override {
    const int64_t pixels = extent_[0] * extent_[1];
    const int64_t most = std::max<int64_t>(kMostLanes, kChunkValues / channels_);
    const bool is_copy = form_ != Form::kPlanes || pixels == 1 || channels_ == 1;
    for_each_span(job.rows, extent_[1], is_copy ? extent_[1] : most, [&](const Span& span) {
      const uint8_t* from = worker.at(input_, span.image, span.row, span.column);
      auto* image = static_cast<uint8_t*>(worker.arrays.output) +
                    (worker.first_image + span.image) * pixels * input_.pixel;
      const int64_t pixel = span.row * extent_[1] + span.column;
      const int64_t bytes = span.count * input_.pixel;
      if (!is_copy) {
        to_planes(reinterpret_cast<const float*>(from), channels_, span.count,
                  reinterpret_cast<float*>(image) + pixel, pixels);
      } else if (halves_) {
        std::transform(from, from + bytes, image + pixel * input_.pixel,
                       [](uint8_t code) { return code / 2; });
      } else {
        std::copy_n(from, bytes, image + pixel * input_.pixel);
      }
    });
  }

 private:
  Place input_;
  Form form_;
  bool halves_;  // Outside, signs are 0 and 1.
};

}  // namespace

std::unique_ptr<Stage> make_move(const Setting& setting) {
  switch (setting.step.source) {
    case Source::kInput:
      return std::make_unique<Input>(setting);
    case Source::kPick:
      return std::make_unique<Pick>(setting);
    case Source::kFlatten:
      return std::make_unique<Flatten>(setting);
    case Source::kRows:
      return std::make_unique<Rows>(setting);
    default:
      return std::make_unique<Output>(setting);
  }
}

}  // namespace mxops::engine
