// A step that is bound to sizes and to its places in the arena, and can run.
#pragma once

#include <atomic>

#include "engine/arena.h"
#include "engine/packing.h"

namespace mxops::engine {

// What a stage is made from.
struct Setting {
  const Program& program;
  const Step& step;
  Axes<int64_t> source_extent;
  Axes<int64_t> result_extent;
  const std::vector<Layout>& layouts;
  const Numbers& numbers;
};

// The arrays of one call.
struct Arrays {
  const void* const* inputs;
  void* output;
  std::atomic<bool>* has_nan;  // For each image.
};

struct Worker : Workspace {
  Arrays arrays{};
  uint8_t* scratch = nullptr;
  int64_t first_image = 0;  // Of the batch, which is the first in the arena.
};

// Rows count on through the images. Parts are of the channels.
struct Job {
  Range rows;
  Range parts;
  Bytes ahead;  // The weights that its thread will need next.
};

class Stage {
 public:
  struct Size {
    int64_t rows = 0;  // Of an image.
    int64_t parts = 1;
    int64_t row_height = 1;  // In rows of the source.
    int64_t least_rows = 1;  // That a job is efficient with.
    int64_t scratch = 0;
    double cycles = 0;  // Roughly, for one image.
  };

  explicit Stage(const Setting& setting);
  Stage(const Stage&) = delete;
  Stage& operator=(const Stage&) = delete;
  virtual ~Stage() = default;

  virtual void run(const Job& job, Worker& worker) const = 0;
  [[nodiscard]] virtual Bytes weights(Range /*parts*/) const { return {}; }
  [[nodiscard]] const Size& size() const { return size_; }

 protected:
  // Calls body(span) for the job's pixels, at most `most` at a time.
  template <class Body>
  void for_each_span(Range rows, int64_t columns, int64_t most, const Body& body) const {
    Span span{rows.begin / size_.rows, rows.begin % size_.rows, 0, 0};
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      for (span.column = 0; span.column < columns; span.column += span.count) {
        span.count = std::min(most, columns - span.column);
        body(span);
      }
      if (++span.row == size_.rows) span = {span.image + 1, 0, 0, 0};
    }
  }

  Axes<int64_t> extent_;  // Of the source.
  int64_t channels_;
  Chain chain_;
  Size size_;

 private:
  Action action_of(const Instruction& instruction, const Setting& setting);
  void add_levels(const Instruction& instruction, const Setting& setting, Action& action);

  std::vector<Action> actions_;
  std::vector<Aligned<float>> constants_;
  std::vector<Aligned<int32_t>> zeros_;
};

std::unique_ptr<Stage> make_layer(const Setting& setting, const Method& method,
                                  std::shared_ptr<const Packing> packing);
// With a `maker`, it has that make the rows that it needs.
std::unique_ptr<Stage> make_pooling(const Setting& setting, std::unique_ptr<Stage> maker);
// Any other step.
std::unique_ptr<Stage> make_move(const Setting& setting);

}  // namespace mxops::engine
