// Layers that multiply each window where it lies.
#include "engine/steps/layer.h"
#include "engine/steps/rim.h"

namespace mxops::engine {
namespace {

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
    }
  }

  void run(const Job& job, Worker& worker) const override {
    const int64_t rounds =
        divide_up(job.rows.size() * extent_[1], kPixelsPerFetch + (rim_ ? 1 : 0));
    Ahead ahead = pace(job, rounds, kLineBytes);
    for_each_band(job, worker, [&](Range rows, const Workspace& input) {
      for (int64_t row = rows.begin, end = 0; row < rows.end; row = end) {
        end = rim_ ? std::min(rows.end, round_up(row + 1, extent_[0])) : rows.end;
        run_rows({row, end}, job.parts, input, worker, ahead);
      }
    });
  }

 private:
  void run_rows(Range rows, Range parts, const Workspace& input, const Worker& worker,
                Ahead& ahead) const {
    for_each_chunk_of_windows(rows, input, [&](const Chunk& chunk) {
      for (int64_t part = parts.begin; part < parts.end; ++part) {
        if (rim_ && rows.size() == extent_[0]) {
          rim_->multiply_image(part, chunk.corners.data(), worker.scratch, ahead);
        } else {
          multiply(panels_[part], chunk.corners.data(), chunk.count, sums_at(worker.scratch),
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
    const int64_t index = windows_[axis].start(place) + tap * windows_[axis].dilation;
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

// The kernel itself runs a chain that only scales the sums, to store them as floats or as bits.
class Brief final : public Layer {
 public:
  static bool suits(const Setting& setting, const Method& method, const Packing& packing) {
    const auto fills_vectors = [](const PackedPanel& panel) {
      return panel.filters.size() == int64_t{panel.vectors} * abilities().lanes;
    };
    const Step& step = setting.step;
    if (step.phases() > 1 || method.product == Product::kLanes || !packing.tap_sums.empty() ||
        setting.program.tensors[step.tensor].kind == Kind::kFloats || step.chain.empty() ||
        !std::all_of(packing.panels.begin(), packing.panels.end(), fills_vectors) ||
        !step.chain.back().writes()) {
      return false;
    }
    const Layout& result = setting.layouts[step.chain.back().target];
    if (!result.border.empty() && result.extent[1] < kLeastRowPixels) return false;
    if (result.place.storage == Storage::kBits) return step.chain.size() == 1;
    return result.place.storage == Storage::kFloats && step.chain.size() == 2 &&
           step.chain[0].operation == Operation::kScale;
  }

  Brief(const Setting& setting, const Method& method, std::shared_ptr<const Packing> packing)
      : Layer(setting, method, std::move(packing)), result_(chain_.end[-1].place) {
    bind_panels(input_.row, input_.pixel);
    for (int64_t part = 0; part < size_.parts; ++part) {
      const int64_t first = filters_of(part).begin;
      panels_[part].scale = chain_.begin->first + first;
      panels_[part].bias = chain_.begin->second + first;
      if (result_.storage == Storage::kBits) panels_[part].limit = chain_.begin->limit + first;
    }
    has_gaps_ = !setting.layouts[setting.step.chain.back().target].border.empty();
  }

  void run(const Job& job, Worker& worker) const override {
    Ahead ahead = pace(job, divide_up(job.rows.size() * extent_[1], kPixelsPerFetch), kLineBytes);
    const auto write = [&](const Chunk& chunk) {
      const Span& first = chunk.pieces[0].span;
      uint8_t* to = worker.at(result_, first.image, first.row, first.column);
      for (int64_t part = job.parts.begin; part < job.parts.end; ++part) {
        multiply(panels_[part], chunk.corners.data(), chunk.count,
                 {to + bytes_of(result_.storage, filters_of(part).begin), result_.pixel}, ahead);
      }
    };
    for_each_band(job, worker, [&](Range rows, const Workspace& input) {
      const int64_t together = has_gaps_ ? 1 : rows.size();
      for (int64_t row = rows.begin; row < rows.end; row += together) {
        for_each_chunk_of_windows({row, row + together}, input, write);
      }
    });
  }

 private:
  static constexpr int64_t kLeastRowPixels = 24;  // For tiles that cannot go on into the next row.

  Place result_;
  bool has_gaps_;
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

}  // namespace

std::unique_ptr<Stage> make_layer(const Setting& setting, const Method& method,
                                  std::shared_ptr<const Packing> packing) {
  if (method.winograd > 0) return make_winograd(setting, method, std::move(packing));
  if (method.product == Product::kTiles)
    return std::make_unique<Tiled>(setting, method, std::move(packing));
  if (Brief::suits(setting, method, *packing))
    return std::make_unique<Brief>(setting, method, std::move(packing));
  return std::make_unique<Direct>(setting, method, std::move(packing));
}

}  // namespace mxops::engine
