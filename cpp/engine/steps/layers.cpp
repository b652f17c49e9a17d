// Convolutions and dense layers. Each takes some pixels through all panels of its job at a time.
#include "engine/steps/rim.h"
#include "engine/steps/stage.h"

namespace mxops::engine {
namespace {

constexpr int64_t kSumsPitch = int64_t{kPanelVectors} * kLineBytes;  // At most, for a pixel.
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
    size_.scratch = (kChunkPixels + 1) * kSumsPitch;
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
                         top_ - 1});
    }
  }

  [[nodiscard]] Range filters_of(int64_t part) const {
    return packing_->panels[part * per_part_].filters;
  }

  [[nodiscard]] const uint8_t* corner(const Worker& worker, int64_t image, int64_t row,
                                      int64_t column) const {
    return worker.at(input_, image, row * windows_[0].stride - windows_[0].before,
                     column * windows_[1].stride - windows_[1].before);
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

  Place input_;
  Axes<Window> windows_;
  int top_;
  int64_t per_part_;
  int64_t pitch_ = int64_t{kPanelVectors} * abilities().lanes;  // Of a pixel's sums.
  std::shared_ptr<const Packing> packing_;
  std::vector<Panel> panels_;

 private:
  Product product_;
  std::vector<int32_t> offsets_;
  std::vector<std::array<Range, 2>> runs_;
};

class Direct final : public Layer {
 public:
  Direct(const Setting& setting, const Method& method, std::shared_ptr<const Packing> packing)
      : Layer(setting, method, std::move(packing)),
        input_extent_(setting.layouts[setting.step.tensor].extent) {
    bind_panels(input_.row, input_.pixel);
    rim_ = Rim::of(setting.layouts[setting.step.tensor], windows_, extent_, *packing_, panels_);
    if (rim_) {
      size_.least_rows = extent_[0];
      size_.scratch *= 2;
    } else if (only_scales(setting, method)) {
      for (int64_t part = 0; part < size_.parts; ++part) {
        panels_[part].scale = chain_.begin->first + filters_of(part).begin;
        panels_[part].bias = chain_.begin->second + filters_of(part).begin;
      }
    }
  }

  void run(const Job& job, Worker& worker) const override {
    fetch_input(job, worker);
    const int64_t rounds =
        divide_up(job.rows.size() * extent_[1], kPixelsPerFetch + (rim_ ? 1 : 0));
    Ahead ahead = pace(job, rounds, kLineBytes);
    for (int64_t row = job.rows.begin, end = 0; row < job.rows.end; row = end) {
      end = rim_ ? std::min(job.rows.end, round_up(row + 1, extent_[0])) : job.rows.end;
      run_rows({row, end}, job.parts, worker, ahead);
    }
  }

 private:
  static constexpr int64_t kWanted = 48;  // Whole tiles, of any height.

  // Then the kernel writes the floats itself, if they lie in one piece and fill its vectors.
  [[nodiscard]] bool only_scales(const Setting& setting, const Method& method) const {
    const std::vector<Instruction>& chain = setting.step.chain;
    const auto is_whole = [](const PackedPanel& panel) {
      return panel.filters.size() == int64_t{panel.vectors} * abilities().lanes;
    };
    return chain.size() == 2 && chain[0].operation == Operation::kScale &&
           chain[1].operation == Operation::kStore && chain_.takes_integers &&
           method.product != Product::kLanes && packing_->tap_sums.empty() &&
           setting.step.phases() == 1 && setting.layouts[chain[1].target].border.empty() &&
           std::all_of(packing_->panels.begin(), packing_->panels.end(), is_whole);
  }

  void run_rows(Range rows, Range parts, const Worker& worker, Ahead& ahead) const {
    const int64_t stride = windows_[1].stride * input_.pixel;
    const auto locate = [&](const Span& span, int64_t count, const uint8_t** corners) {
      const uint8_t* first = corner(worker, span.image, span.row, span.column);
      for (int64_t i = 0; i < count; ++i) corners[i] = first + i * stride;
    };
    for_each_chunk(rows, extent_[1], kWanted, kChunkPixels, locate, [&](const Chunk& chunk) {
      for (int64_t part = parts.begin; part < parts.end; ++part) {
        if (panels_[part].scale != nullptr) {
          const Place& place = chain_.begin[1].place;
          const Span& first = chunk.pieces[0].span;
          uint8_t* to =
              worker.at(place, first.image, first.row, first.column) + filters_of(part).begin * 4;
          multiply(panels_[part], chunk.corners.data(), chunk.count, {to, place.pixel}, ahead);
          continue;
        }
        if (rim_ && rows.size() == extent_[0]) {
          rim_->multiply_image(part, chunk.corners.data(), worker.scratch, ahead);
        } else {
          multiply(panels_[part], chunk.corners.data(), chunk.count, {worker.scratch, pitch_ * 4},
                   ahead);
        }
        for (const auto& [span, first] : chunk) {
          uint32_t* sums = reinterpret_cast<uint32_t*>(worker.scratch) + first * pitch_;
          if (!packing_->tap_sums.empty()) make_up_for_border(span, filters_of(part), sums);
          finish(chain_, worker, span, filters_of(part), sums, pitch_);
        }
      }
    });
  }

  [[nodiscard]] bool is_outside(int axis, int64_t place, int64_t tap) const {
    const Window& window = windows_[axis];
    const int64_t index = place * window.stride + tap * window.dilation - window.before;
    return index < 0 || index >= input_extent_[axis];
  }

  // The border's bits have counted as -1.
  void make_up_for_border(const Span& span, Range filters, uint32_t* sums) const {
    const auto touches = [this](int axis, int64_t place) {
      return is_outside(axis, place, 0) || is_outside(axis, place, windows_[axis].kernel - 1);
    };
    for (int64_t column = span.column; column < span.column + span.count;
         ++column, sums += pitch_) {
      if (!touches(0, span.row) && !touches(1, column)) continue;
      const int32_t* missing = &packing_->tap_sums[filters.begin];
      for (int64_t y = 0; y < windows_[0].kernel; ++y) {
        for (int64_t x = 0; x < windows_[1].kernel; ++x, missing += channels_) {
          if (!is_outside(0, span.row, y) && !is_outside(1, column, x)) continue;
#pragma omp simd
          for (int64_t i = 0; i < filters.size(); ++i) sums[i] += missing[i];
        }
      }
    }
  }

  Axes<int64_t> input_extent_;
  std::optional<Rim> rim_;
};

// AMX takes 16 pixels at one stride. Where rows are short, a run goes on through the border.
class Tiled final : public Layer {
 public:
  Tiled(const Setting& setting, const Method& method, std::shared_ptr<const Packing> packing)
      : Layer(setting, method, std::move(packing)), stride_(windows_[1].stride * input_.pixel) {
    bind_panels(input_.row, input_.pixel);
  }

  void run(const Job& job, Worker& worker) const override {
    Ahead ahead =
        pace(job, divide_up(job.rows.size() * extent_[1], kTilePixels), kMostBytesPerFetch);
    Chunk chunk;
    const auto flush = [&] {
      for (int64_t part = job.parts.begin; part < job.parts.end; ++part) {
        multiply_tiles(panels_[part], chunk.corners.data(), chunk.count, stride_, worker.scratch,
                       ahead);
        for (const auto& [span, first] : chunk) {
          finish(chain_, worker, span, filters_of(part), worker.scratch + first * kSumsPitch,
                 pitch_);
        }
      }
      chunk.clear();
    };
    for_each_span(job.rows, extent_[1], extent_[1], [&](Span span) {
      while (span.count > 0) {
        const uint8_t* first = corner(worker, span.image, span.row, span.column);
        int64_t distance = chunk.count > 0 ? first - chunk.corners[chunk.count - 1] : -1;
        if (distance < 0 || distance >= kTilePixels * stride_ || distance % stride_ != 0) {
          if (chunk.count == 2) flush();
          chunk.corners[chunk.count++] = first;
          distance = 0;
        }
        const int64_t place = distance == 0 ? 0 : distance / stride_;
        const int64_t taken = std::min(span.count, kTilePixels - place);
        chunk.add({span.image, span.row, span.column, taken},
                  (chunk.count - 1) * kTilePixels + place);
        span.column += taken;
        span.count -= taken;
      }
    });
    flush();
  }

 private:
  static constexpr int64_t kMostBytesPerFetch = int64_t{8} * kLineBytes;

  int64_t stride_;
};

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
        multiply(panel[i], chunk.corners.data(), chunk.count,
                 {sums + i * kPositionBytes, pitch_ * 4}, ahead);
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

std::unique_ptr<Stage> make_layer(const Setting& setting, const Method& method,
                                  std::shared_ptr<const Packing> packing) {
  if (method.winograd == 2)
    return std::make_unique<Winograd<2>>(setting, method, std::move(packing));
  if (method.winograd == 4)
    return std::make_unique<Winograd<4>>(setting, method, std::move(packing));
  if (method.product == Product::kTiles) {
    return std::make_unique<Tiled>(setting, method, std::move(packing));
  }
  return std::make_unique<Direct>(setting, method, std::move(packing));
}

}  // namespace mxops::engine
