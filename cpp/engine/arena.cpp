#include "engine/arena.h"

#include <cstring>
#include <functional>
#include <map>
#include <numeric>

#include "engine/filters.h"

namespace mxops::engine {
namespace {

bool can_be_band(const Program& program, size_t index, const std::vector<int>& readers) {
  const Step& maker = program.steps[index];
  const Step& pooling = program.steps[index + 1];
  const Window& rows = pooling.windows[0];
  if (!maker.is_layer() || maker.phases() > 1 || pooling.source != Source::kMaximum ||
      rows.kernel == 0 || readers[pooling.tensor] > 1 ||
      program.tensors[pooling.tensor].channels != maker.channels) {
    return false;
  }
  bool writes_band = false;
  bool writes_others = false;
  for (const Instruction& each : maker.chain) {
    if (each.writes()) (each.target == pooling.tensor ? writes_band : writes_others) = true;
  }
  // Others need each row to be made once, and before anything reads them.
  const bool is_partition = rows.kernel == rows.stride && rows.before == 0 && rows.stride % 2 == 0;
  const auto reads = [](const Instruction& each) { return each.reads(); };
  const bool reads_others = std::any_of(pooling.chain.begin(), pooling.chain.end(), reads);
  return writes_band && (!writes_others || (is_partition && !reads_others));
}

void note_uses(const Program& program, std::vector<Layout>& layouts) {
  const std::vector<bool> bands = find_bands(program);
  for (size_t i = 0; i < program.steps.size(); ++i) {
    const Step& step = program.steps[i];
    const auto time = static_cast<int64_t>(bands[i] ? i + 1 : i);
    const auto use = [&](int tensor) {
      Range& life = layouts[tensor].life;
      life = {life.size() == 0 ? time : life.begin, time + 1};
    };
    if (step.source != Source::kInput) use(step.tensor);
    for (const Instruction& each : step.chain) {
      if (each.reads() || each.writes()) use(each.target);
    }
    if (bands[i]) layouts[program.steps[i + 1].tensor].place.is_band = true;
  }
}

void widen_border(const Axes<Window>& windows, const Axes<int64_t>& output, Layout& layout) {
  for (const int axis : {0, 1}) {
    const Window& window = windows[axis];
    const int64_t end = size_of(output[axis] - 1, window.stride) + window.reach() - window.before;
    layout.before[axis] = std::max(layout.before[axis], window.before);
    layout.after[axis] = std::max(layout.after[axis], end - layout.extent[axis]);
  }
}

void set_strides(const Tensor& tensor, Layout& layout) {
  const auto padded = [&](int axis) {
    return layout.before[axis] + layout.extent[axis] + layout.after[axis];
  };
  Place& place = layout.place;
  place.pixel = bytes_of(place.storage, tensor.channels);
  place.row = size_of(padded(1), place.pixel);
  place.image = place.is_band ? 0 : size_of(padded(0), place.row);
  place.offset = layout.before[0] * place.row + layout.before[1] * place.pixel;
}

void set_levels(const Tensor& tensor, const Numbers& numbers, Layout& layout) {
  const int64_t count = tensor.channels + kOverRead;
  layout.zero = tensor.kind == Kind::kCodes
                    ? numbers.integers(tensor.zero, count, 0, tensor.top)
                    : std::vector<int32_t>(count, tensor.kind == Kind::kSigns ? 1 : 0);
  if (layout.before == Axes<int64_t>{} && layout.after == Axes<int64_t>{}) return;
  layout.border.resize(layout.place.row);
  if (tensor.kind == Kind::kFloats) return;
  for (int64_t channel = 0; channel < tensor.channels; ++channel) {
    const int code = layout.zero[channel] + tensor.border;
    require(code >= 0 && code <= tensor.top, "the program is damaged: a border has no code");
    if (layout.place.storage == Storage::kBytes) {
      layout.border[channel] = code;
    } else if (code == tensor.top) {
      layout.border[channel / 8] |= 1 << channel % 8;
    }
  }
  for (int64_t i = layout.place.pixel; i < layout.place.row; ++i) {
    layout.border[i] = layout.border[i - layout.place.pixel];
  }
}

// A layer that adds a tensor for the last time writes its floats over that, into lines that it has
// just read. Gives, for each tensor, the one whose memory it has.
std::vector<size_t> share_sums(const Program& program, std::vector<Layout>& layouts) {
  std::vector<size_t> homes(layouts.size());
  std::iota(homes.begin(), homes.end(), 0);
  for (size_t i = 0; i < program.steps.size(); ++i) {
    const Step& step = program.steps[i];
    const auto is_plain = [&](const Instruction& each) {
      const Layout& layout = layouts[each.target];
      return layout.place.storage == Storage::kFloats && !layout.place.is_band &&
             layout.border.empty() && each.target != step.tensor &&
             program.tensors[each.target].channels == step.channels;
    };
    const auto read =
        std::find_if(step.chain.rbegin(), step.chain.rend(), std::mem_fn(&Instruction::reads));
    if (!step.is_layer() || read == step.chain.rend() || !is_plain(*read)) continue;
    const auto write = std::find_if(read.base(), step.chain.end(), [&](const Instruction& each) {
      return each.writes() && is_plain(each) &&
             layouts[each.target].extent == layouts[read->target].extent;
    });
    if (write == step.chain.end() || layouts[read->target].life.end != static_cast<int64_t>(i) + 1)
      continue;
    homes[write->target] = homes[read->target];
    layouts[homes[read->target]].life.end = layouts[write->target].life.end;
  }
  return homes;
}

// The largest first, each in the lowest gap that is free for all its life.
int64_t assign_offsets(std::vector<Layout>& layouts, const std::vector<size_t>& homes,
                       int64_t images) {
  std::multimap<int64_t, Layout*> by_size;
  for (size_t i = 0; i < layouts.size(); ++i) {
    if (homes[i] == i) by_size.emplace(-layouts[i].place.image, &layouts[i]);
  }
  std::vector<std::pair<Range, Range>> taken;  // Bytes and life, from the lowest bytes up.
  int64_t total = 0;
  for (const auto& entry : by_size) {
    Layout* layout = entry.second;
    const int64_t size = round_up(size_of(images, layout->place.image), kLineBytes);
    if (size == 0) continue;
    int64_t offset = 0;
    for (const auto& [bytes, life] : taken) {
      const bool meets = life.begin < layout->life.end && layout->life.begin < life.end;
      if (meets && bytes.begin < offset + size) offset = std::max(offset, bytes.end);
    }
    const auto is_above = [offset](const auto& other) { return other.first.begin > offset; };
    taken.insert(std::find_if(taken.begin(), taken.end(), is_above),
                 {{offset, offset + size}, layout->life});
    layout->place.offset += offset;
    total = std::max(total, size_of(offset + size));
  }
  for (size_t i = 0; i < layouts.size(); ++i)
    layouts[i].place.offset = layouts[homes[i]].place.offset;
  return total;
}

}  // namespace

void Layout::fill_border(const Workspace& space, int64_t images, int64_t part,
                         int64_t parts) const {
  const int64_t height = before[0] + extent[0] + after[0];
  const Range rows = Range{0, images * height}.part(part, parts);
  const int64_t left = before[1] * place.pixel;
  const int64_t right = after[1] * place.pixel;
  uint8_t* start = space.at(place, 0, rows.begin - before[0], -before[1]);
  for (int64_t row = rows.begin, y = row % height; row < rows.end; ++row, start += place.row) {
    if (y < before[0] || y >= before[0] + extent[0]) {
      std::memcpy(start, border.data(), place.row);
    } else {
      std::memcpy(start, border.data(), left);
      std::memcpy(start + place.row - right, border.data(), right);
    }
    if (++y == height) y = 0;
  }
}

std::vector<bool> find_bands(const Program& program) {
  std::vector<int> readers(program.tensors.size());
  for (const Step& step : program.steps) {
    if (step.source != Source::kInput) ++readers[step.tensor];
    for (const Instruction& each : step.chain) {
      if (each.reads()) ++readers[each.target];
    }
  }
  std::vector<bool> bands(program.steps.size());
  for (size_t i = 0; i + 1 < bands.size(); ++i) bands[i] = can_be_band(program, i, readers);
  return bands;
}

// As many as keep the tensors in the cache, or else no larger than the weights that they then
// share.
int64_t images_at_once(const Program& program, const Extents& extents, int64_t images,
                       int threads) {
  const std::vector<bool> bands = find_bands(program);
  int64_t largest = 1;
  int64_t weights = 0;
  for (size_t i = 0; i < program.steps.size(); ++i) {
    const Step& step = program.steps[i];
    if (step.source == Source::kInput || (i > 0 && bands[i - 1])) continue;
    const Tensor& data = program.tensors[step.tensor];
    const auto& [rows, columns] = extents.of_sources[i];
    const auto& [data_rows, data_columns] = extents.of_tensors[step.tensor];
    const int64_t written = bands[i] ? 0 : size_of(rows, columns, step.channels, sizeof(float));
    largest = std::max(largest, size_of(data_rows, data_columns, data.channels) + written);
    if (step.is_layer()) weights += size_of(step.channels, Filters(step, data).stored_length());
  }
  const int64_t most = std::max<int64_t>(1, std::max(kCacheBytes * threads, weights / 2) / largest);
  return divide_up(images, divide_up(images, most));
}

Arena lay_out(const Program& program, const Extents& extents, const std::vector<Method>& methods,
              int64_t images, const Numbers& numbers) {
  std::vector<Layout> layouts(program.tensors.size());
  for (size_t i = 0; i < layouts.size(); ++i) {
    layouts[i].extent = extents.of_tensors[i];
    if (program.tensors[i].kind != Kind::kFloats) layouts[i].place.storage = Storage::kBytes;
  }
  note_uses(program, layouts);
  int64_t longest_stride = 1;
  for (size_t i = 0; i < program.steps.size(); ++i) {
    const Step& step = program.steps[i];
    if (!step.is_layer()) continue;
    const Filters filters(step, program.tensors[step.tensor]);
    Layout& layout = layouts[step.tensor];
    widen_border(filters.windows(), extents.of_sources[i], layout);
    if (methods[i].product == Product::kBits) layout.place.storage = Storage::kBits;
    longest_stride = std::max(longest_stride, filters.windows()[1].stride);
  }
  // Winograd's tiles and AMX's runs may overhang an image. What they make of that is dropped.
  int64_t overhang = 0;
  for (size_t i = 0; i < layouts.size(); ++i) {
    set_strides(program.tensors[i], layouts[i]);
    set_levels(program.tensors[i], numbers, layouts[i]);
    const Place& place = layouts[i].place;
    overhang =
        std::max(overhang, 3 * place.row + size_of(kTilePixels, longest_stride, place.pixel));
  }
  const std::vector<size_t> homes = share_sums(program, layouts);
  const int64_t bytes = assign_offsets(layouts, homes, images) + overhang + kOverRead;
  return {std::move(layouts), round_up(bytes, kLineBytes)};
}

}  // namespace mxops::engine
