#include "engine/plan.h"

#include <utility>

namespace mxops::engine {
namespace {

// Below so many cycles, waking the other threads costs more than they save.
constexpr double kLeastParallelCycles = 1e5;
constexpr double kLeastJobCycles = 1.5e4;
// A thread that takes all filters of a larger layer would wait for their weights.
constexpr int64_t kSharedWeightBytes = 1 << 18;
constexpr int64_t kJobWeightBytes = 1 << 17;  // Each job fetches those of the next.
constexpr int64_t kMostBytesAhead = 1 << 19;

// A thread's share has neighbouring rows, or else filters. Its jobs get smaller towards the end,
// where a faster thread may take them over.
std::vector<Job> cut_into_jobs(const Stage& stage, int64_t images, int threads) {
  const Stage::Size& size = stage.size();
  const int64_t rows = images * size.rows;
  const int64_t bytes = stage.weights({0, size.parts}).size;
  const int64_t wanted = bytes > kSharedWeightBytes ? round_up(bytes / kJobWeightBytes, threads)
                                                    : divide_up(threads, rows);
  const int64_t groups = std::min(size.parts, wanted);
  const double row_cycles = size.cycles / static_cast<double>(size.rows * groups);
  const int64_t least =
      std::max(size.least_rows, static_cast<int64_t>(kLeastJobCycles / row_cycles));
  std::vector<std::vector<Job>> shares(threads);
  size_t most = 0;
  for (int thread = 0; thread < threads; ++thread) {
    for (Range left = Range{0, groups * rows}.part(thread, threads); left.size() > 0;) {
      const int64_t first = left.begin % rows;
      const int64_t whole = std::min(left.size(), rows - first);
      const int64_t half =
          threads == 1 ? whole
                       : round_up(std::max(least, divide_up(left.size(), 2)), size.least_rows);
      const int64_t count = 4 * (whole - half) < 3 * least ? whole : half;
      shares[thread].push_back(
          {{first, first + count}, Range{0, size.parts}.part(left.begin / rows, groups), {}});
      left.begin += count;
    }
    most = std::max(most, shares[thread].size());
  }
  std::vector<Job> jobs;
  for (std::vector<Job>& share : shares) {
    share.resize(most);
    jobs.insert(jobs.end(), share.begin(), share.end());
  }
  return jobs;
}

// The jobs that share weights each fetch a part of those that their thread needs after them.
void look_ahead(std::vector<Phase>& phases, int threads) {
  for (int thread = 0; thread < threads; ++thread) {
    std::vector<Job*> waiting;
    const uint8_t* current = nullptr;
    for (Phase& phase : phases) {
      const Range own = Range{0, static_cast<int64_t>(phase.jobs.size())}.part(thread, threads);
      for (int64_t i = own.begin; i < own.end; ++i) {
        const Bytes weights = phase.stage->weights(phase.jobs[i].parts);
        if (weights.size == 0) continue;
        if (weights.data != current) {
          const auto count = static_cast<int64_t>(waiting.size());
          for (int64_t k = 0; k < count; ++k) {
            const Range part = Range{0, std::min(weights.size, kMostBytesAhead)}.part(k, count);
            waiting[k]->ahead = {weights.data + part.begin, part.size()};
          }
          waiting.clear();
          current = weights.data;
        }
        waiting.push_back(&phase.jobs[i]);
      }
    }
  }
}

std::unique_ptr<Stage> make_stage(const Plan& plan, size_t index, const Numbers& numbers,
                                  const Plan::Packings& packings, std::unique_ptr<Stage> maker) {
  const Step& step = plan.program.steps[index];
  const Setting setting{
      plan.program,       step,   plan.extents.of_sources[index], plan.extents.of_results[index],
      plan.arena.layouts, numbers};
  if (step.source == Source::kMaximum || step.source == Source::kAverage) {
    return make_pooling(setting, std::move(maker));
  }
  if (!step.is_layer()) return make_move(setting);
  const Method& method = plan.methods[index];
  return make_layer(setting, method, packings(index, method, [&] {
                      return pack(step, plan.program.tensors[step.tensor],
                                  plan.arena.layouts[step.tensor].zero, method, numbers);
                    }));
}

}  // namespace

Plan::Plan(Program read, std::shared_ptr<const Numbers> stored, const std::vector<Shape>& inputs,
           const Options& options, const Packings& packings)
    : program(std::move(read)),
      numbers(std::move(stored)),
      extents(find_extents(program, inputs)),
      images(inputs[0].images),
      images_at_once(engine::images_at_once(program, extents, images, options.threads)),
      threads(options.threads),
      methods(choose_methods(program, extents, *numbers, images_at_once, options.preference)),
      arena(lay_out(program, extents, methods, images_at_once, *numbers)),
      slot_bytes((int64_t{program.slots} + 1) * kSlotBytes) {
  const std::vector<bool> bands = find_bands(program);
  std::unique_ptr<Stage> maker;
  double cycles = 0;
  int64_t scratch = 0;
  for (size_t i = 0; i < program.steps.size(); ++i) {
    auto stage = make_stage(*this, i, *numbers, packings, std::exchange(maker, nullptr));
    uses_tiles |= methods[i].product == Product::kTiles;
    cursor_bytes = std::max(
        cursor_bytes, round_up(size_of(program.steps[i].chain.size(), sizeof(Pixels)), kLineBytes));
    if (bands[i]) {
      maker = std::move(stage);
      continue;
    }
    cycles += stage->size().cycles * static_cast<double>(images);
    scratch = std::max(scratch, round_up(stage->size().scratch, kLineBytes));
    Phase& phase = phases.emplace_back();
    phase.step = i;
    phase.stage = std::move(stage);
    for (const Layout& layout : arena.layouts) {
      const bool begins = layout.life.begin == static_cast<int64_t>(i);
      if (begins && !layout.border.empty()) phase.borders.push_back(&layout);
    }
  }
  thread_bytes = slot_bytes + cursor_bytes + scratch;
  if (cycles < kLeastParallelCycles) threads = 1;
  for (Phase& phase : phases) phase.jobs = cut_into_jobs(*phase.stage, images_at_once, threads);
  look_ahead(phases, threads);
}

}  // namespace mxops::engine
