// Convolutions and dense layers. Each takes some pixels through all panels of its job at a time.
#pragma once

#include <optional>

#include "engine/steps/pairing.h"
#include "engine/steps/stage.h"

namespace mxops::engine {

constexpr int64_t kSumsPitch = int64_t{kPanelVectors} * kLineBytes;  // At most, for a pixel.
constexpr int64_t kChunkSumsBytes = (kChunkPixels + 1) * kSumsPitch;
constexpr int64_t kPixelsPerFetch = 6;
constexpr int64_t kLeastJobPixels = 24;

// Pixels that are multiplied together, and which of their sums belong to which span.
struct Chunk {
  struct Piece {
    Span span;
    int64_t first;
  };

  std::array<const uint8_t*, kChunkPixels> corners;
  std::array<Piece, kChunkPixels> pieces;
  int64_t count = 0;
  int64_t piece_count = 0;

  void add(const Span& span, int64_t first) { pieces[piece_count++] = {span, first}; }
  [[nodiscard]] const Piece* begin() const { return pieces.data(); }
  [[nodiscard]] const Piece* end() const { return pieces.data() + piece_count; }
  void clear() { count = piece_count = 0; }
};

class Layer : public Stage {
 public:
  [[nodiscard]] Bytes weights(Range parts) const override {
    if (parts.size() == 0) return {};
    const int64_t begin = packing_->panels[parts.begin * per_part_].bytes.begin;
    const int64_t end = packing_->panels[parts.end * per_part_ - 1].bytes.end;
    return {packing_->weights.data() + begin, end - begin};
  }

 protected:
  Layer(const Setting& setting, const Method& method, std::shared_ptr<const Packing> packing)
      : Stage(setting),
        input_(setting.layouts[setting.step.tensor].place),
        windows_(Filters(setting.step, setting.program.tensors[setting.step.tensor]).windows()),
        top_(setting.program.tensors[setting.step.tensor].top),
        per_part_(method.winograd > 0 ? positions_of(method.winograd) : 1),
        packing_(std::move(packing)),
        product_(method.product) {
    chain_.takes_integers = input_.storage != Storage::kFloats;
    size_.parts = static_cast<int64_t>(packing_->panels.size()) / per_part_;
    size_.cycles += method.cycles;
    size_.least_rows = divide_up(kLeastJobPixels, extent_[1]);
    size_.scratch = kChunkSumsBytes;
    if (product_ == Product::kBits) {
      const Filters filters(setting.step, setting.program.tensors[setting.step.tensor]);
      input_ = pairing_.emplace(input_, filters, extent_[1], top_).place();
      size_.scratch += pairing_->scratch();
    }
  }

  // The words are read from something that has these strides.
  void bind_panels(int64_t row, int64_t column) {
    for (const WordPlace& word : packing_->words) {
      const int64_t offset = size_of(word.row, row) + size_of(word.column, column) + word.byte;
      require(offset <= INT32_MAX, "with its padding, an image would be too large");
      offsets_.push_back(static_cast<int32_t>(offset));
    }
    runs_.reserve(packing_->panels.size());
    for (const PackedPanel& each : packing_->panels) {
      runs_.push_back({Range{0, each.words.size()}, Range{}});
      panels_.push_back({product_, each.vectors, runs_.back().data(), &offsets_[each.words.begin],
                         packing_->weights.data() + each.bytes.begin, &packing_->starts[each.start],
                         top_, pairing_ ? offsets_[each.words.begin] + pairing_->to_count() : 0});
    }
  }

  [[nodiscard]] Range filters_of(int64_t part) const {
    return packing_->panels[part * per_part_].filters;
  }

  [[nodiscard]] const uint8_t* corner(const Workspace& space, int64_t image, int64_t row,
                                      int64_t column) const {
    return space.at(input_, image, windows_[0].start(row), windows_[1].start(column));
  }

  // Calls body(rows, space) for all of the job's rows, where `space` has their input ready.
  template <class Body>
  void for_each_band(const Job& job, const Worker& worker, const Body& body) const {
    if (!pairing_) {
      fetch_input(job, worker);
      body(job.rows, worker);
      return;
    }
    const auto start = [&](const Place& place, int64_t row) {
      return place.offset_of(row / size_.rows, windows_[0].start(row % size_.rows),
                             windows_[1].start(0));
    };
    uint8_t* band = worker.scratch + kChunkSumsBytes;
    Workspace space = worker;
    for (int64_t row = job.rows.begin, end = 0; row < job.rows.end; row = end) {
      const auto distance = [&] { return start(input_, end - 1) - start(input_, row); };
      end = job.rows.end;
      while (!pairing_->holds(distance())) end -= (end - row) / 2;
      pairing_->fill(worker.arena + start(pairing_->input(), row), distance(), band);
      space.band_shift = band - worker.arena - start(input_, row);
      body({row, end}, space);
    }
  }

  // A job for some of the filters reads a small input, of which other threads have written much.
  // Asked for at once, its lines arrive side by side.
  void fetch_input(const Job& job, const Worker& worker) const {
    if (job.parts.size() == size_.parts) return;
    const auto start = [&](int64_t row) {
      return corner(worker, row / size_.rows, row % size_.rows * size_.row_height, 0);
    };
    const uint8_t* first = start(job.rows.begin);
    const int64_t bytes =
        start(job.rows.end - 1) - first + (windows_[0].reach() + size_.row_height - 1) * input_.row;
    for (int64_t i = 0; i < std::min(bytes, int64_t{1} << 17); i += kLineBytes)
      __builtin_prefetch(first + i, 0, 2);
  }

  // So that it is all fetched just as the job ends, if `most` bytes at each word allow that.
  [[nodiscard]] Ahead pace(const Job& job, int64_t rounds, int64_t most) const {
    const int64_t words = packing_->panels[job.parts.end * per_part_ - 1].words.end -
                          packing_->panels[job.parts.begin * per_part_].words.begin;
    const uint8_t* first = job.ahead.size > 0 ? job.ahead.data : packing_->weights.data();
    const auto address = reinterpret_cast<uintptr_t>(first);
    return {address, std::min(most, divide_up(job.ahead.size, words * rounds)),
            address + std::max<int64_t>(job.ahead.size - 1, 0)};
  }

  // Calls body(chunk) with `wanted` pixels, or with a few more if they are the last.
  template <class Locate, class Body>
  void for_each_chunk(Range rows, int64_t columns, int64_t wanted, int64_t most,
                      const Locate& locate, const Body& body) const {
    Chunk chunk;
    int64_t left = rows.size() * columns;
    for_each_span(rows, columns, columns, [&](Span span) {
      while (span.count > 0) {
        const int64_t goal = left <= most ? left : wanted;
        const int64_t taken = std::min(span.count, goal - chunk.count);
        chunk.add({span.image, span.row, span.column, taken}, chunk.count);
        locate(span, taken, &chunk.corners[chunk.count]);
        chunk.count += taken;
        span.column += taken;
        span.count -= taken;
        if (chunk.count == goal) {
          body(chunk);
          left -= goal;
          chunk.clear();
        }
      }
    });
  }

  // Likewise, with the corners of the windows in the input.
  template <class Body>
  void for_each_chunk_of_windows(Range rows, const Workspace& space, const Body& body) const {
    constexpr int64_t kWanted = 48;  // Whole tiles, of any height.
    const int64_t stride = windows_[1].stride * input_.pixel;
    const auto locate = [&](const Span& span, int64_t count, const uint8_t** corners) {
      const uint8_t* first = corner(space, span.image, span.row, span.column);
      for (int64_t i = 0; i < count; ++i) corners[i] = first + i * stride;
    };
    for_each_chunk(rows, extent_[1], kWanted, kChunkPixels, locate, body);
  }

  [[nodiscard]] Pixels sums_at(uint8_t* first) const {
    return {first, pitch_ * int64_t{sizeof(uint32_t)}};
  }

  Place input_;
  Axes<Window> windows_;
  int top_;
  int64_t per_part_;
  int64_t pitch_ = int64_t{kPanelVectors} * abilities().lanes;  // Of a pixel's sums.
  std::shared_ptr<const Packing> packing_;
  std::vector<Panel> panels_;

 private:
  Product product_;
  std::optional<Pairing> pairing_;
  std::vector<int32_t> offsets_;
  std::vector<std::array<Range, 2>> runs_;
};

std::unique_ptr<Stage> make_winograd(const Setting& setting, const Method& method,
                                     std::shared_ptr<const Packing> packing);

}  // namespace mxops::engine
