#include "engine/plan.h"

#include <utility>

namespace mxops::engine {
namespace {

// Below so many cycles, waking the other threads costs more than they save.
constexpr double kLeastParallelCycles = 1e5;
constexpr double kJobCycles = 4e4;
constexpr int64_t kMostJobsPerThread = 4;
// A thread that takes all filters of a larger layer would wait for their weights.
constexpr int64_t kSharedWeightBytes = 1 << 18;
constexpr int64_t kMostBytesAhead = 1 << 19;

// Neighbouring jobs, which one thread takes, have neighbouring rows or else filters.
std::vector<Job> cut_into_jobs(const Stage& stage, int64_t images, int threads) {
  const Stage::Size& size = stage.size();
  const Range rows{0, images * size.rows};
  const double cycles = size.cycles * static_cast<double>(images) / threads;
  const auto each = static_cast<int64_t>(std::clamp<double>(cycles / kJobCycles, 1, kMostJobsPerThread));
  const int64_t wanted = threads * (threads == 1 ? 1 : each);
  int64_t groups = std::min(size.parts, divide_up(wanted, rows.size()));
  if (stage.weights({0, size.parts}).size > kSharedWeightBytes) groups = size.parts;
  int64_t bands = std::min(rows.size(), divide_up(wanted, groups));
  while (groups * bands % threads != 0 && bands < std::min<int64_t>(rows.size(), threads)) ++bands;
  std::vector<Job> jobs(round_up(groups * bands, threads));
  const auto count = static_cast<int64_t>(jobs.size());
  for (int64_t i = 0; i < groups * bands; ++i) {
    jobs[i * count / (groups * bands)] = {rows.part(i % bands, bands),
                                          Range{0, size.parts}.part(i / bands, groups), {}};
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
  const Setting setting{plan.program,       step,   plan.extents.of_sources[index], plan.extents.of_results[index],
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

Plan::Plan(Program read, const std::vector<Shape>& inputs, const Options& options,
           const Numbers& numbers, const Packings& packings)
    : program(std::move(read)),
      extents(find_extents(program, inputs)),
      images(inputs[0].images),
      images_at_once(engine::images_at_once(program, extents, images, options.threads)),
      threads(options.threads),
      methods(choose_methods(program, extents, images_at_once, options.preference)),
      arena(lay_out(program, extents, methods, images_at_once, numbers)),
      slot_bytes((int64_t{program.slots} + 1) * kSlotBytes) {
  const std::vector<bool> bands = find_bands(program);
  std::unique_ptr<Stage> maker;
  double cycles = 0;
  for (size_t i = 0; i < program.steps.size(); ++i) {
    auto stage = make_stage(*this, i, numbers, packings, std::exchange(maker, nullptr));
    uses_tiles |= methods[i].product == Product::kTiles;
    if (bands[i]) {
      maker = std::move(stage);
      continue;
    }
    cycles += stage->size().cycles * static_cast<double>(images);
    thread_bytes = std::max(thread_bytes, slot_bytes + round_up(stage->size().scratch, kLineBytes));
    Phase& phase = phases.emplace_back();
    phase.step = i;
    phase.stage = std::move(stage);
    for (const Layout& layout : arena.layouts) {
      const bool begins = layout.life.begin == static_cast<int64_t>(i);
      if (begins && !layout.border.empty()) phase.borders.push_back(&layout);
    }
  }
  if (cycles < kLeastParallelCycles) threads = 1;
  for (Phase& phase : phases) phase.jobs = cut_into_jobs(*phase.stage, images_at_once, threads);
  look_ahead(phases, threads);
}

}  // namespace mxops::engine
