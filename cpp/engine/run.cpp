// Runs a plan in one parallel region. Threads claim its jobs, so none waits for an absent one.
#include <omp.h>
#include <sched.h>

#include <chrono>
#include <limits>

#include "engine/plan.h"

namespace mxops::engine {
namespace {

constexpr int kSpinsBeforeYielding = 1 << 9;

// They count on through all phases, and so are never reset.
struct alignas(kLineBytes) Counter {
  std::atomic<int64_t> value{0};
};

void spin() {
#ifdef __x86_64__
  __builtin_ia32_pause();
#endif
}

// It only grows, so a warm call allocates nothing.
uint8_t* memory_of_thread(int64_t bytes) {
  thread_local Memory memory;
  if (memory.size() < bytes) {
    memory = Memory();
    memory = Memory(bytes);
  }
  return memory.data();
}

class Team {
 public:
  Team(const Plan& plan, const Arrays& arrays, double* seconds)
      : plan_(plan),
        arrays_(arrays),
        seconds_(seconds),
        memory_(memory_of_thread(plan.arena.bytes + size_of(plan.threads, plan.thread_bytes))),
        claimed_(plan.threads) {}

  void work(int thread) {
    uint8_t* own = memory_ + plan_.arena.bytes + thread * plan_.thread_bytes;
    uint8_t* cursors = own + plan_.slot_bytes;
    Worker worker{{memory_, own, reinterpret_cast<Pixels*>(cursors), 0},
                  arrays_,
                  cursors + plan_.cursor_bytes,
                  0};
    if (plan_.uses_tiles) claim_tiles();
    auto before = std::chrono::steady_clock::now();
    int64_t earlier = 0;  // Jobs of one thread, in the phases so far.
    for (; worker.first_image < plan_.images; worker.first_image += plan_.images_at_once) {
      for (const Phase& phase : plan_.phases) {
        const int64_t each = static_cast<int64_t>(phase.jobs.size()) / plan_.threads;
        take_jobs(phase, {earlier, earlier + each}, thread, worker);
        earlier += each;
        wait_until_done(earlier * plan_.threads);
        if (seconds_ == nullptr || thread != 0) continue;
        const auto now = std::chrono::steady_clock::now();
        seconds_[phase.step] += std::chrono::duration<double>(now - before).count();
        before = now;
      }
    }
    if (plan_.uses_tiles) release_tiles();
  }

 private:
  // Its own first, whose inputs it has most likely written.
  void take_jobs(const Phase& phase, Range turns, int thread, Worker& worker) {
    int64_t finished = 0;
    for (int i = 0; i < plan_.threads; ++i) {
      const int owner = (thread + i) % plan_.threads;
      std::atomic<int64_t>& claimed = claimed_[owner].value;
      for (int64_t turn = claimed.load(std::memory_order_relaxed); turn < turns.end;) {
        if (!claimed.compare_exchange_weak(turn, turn + 1, std::memory_order_relaxed)) continue;
        run_job(phase, owner * turns.size() + turn - turns.begin, worker);
        ++finished;
        ++turn;
      }
    }
    if (finished > 0) done_.value.fetch_add(finished, std::memory_order_acq_rel);
  }

  void run_job(const Phase& phase, int64_t index, Worker& worker) const {
    const int64_t images = std::min(plan_.images_at_once, plan_.images - worker.first_image);
    // A thread's first job does its share of the borders.
    const int64_t each = static_cast<int64_t>(phase.jobs.size()) / plan_.threads;
    for (const Layout* layout : phase.borders) {
      if (index % each == 0) layout->fill_border(worker, images, index / each, plan_.threads);
    }
    Job job = phase.jobs[index];
    job.rows.end = std::min(job.rows.end, images * phase.stage->size().rows);
    if (job.rows.size() > 0) phase.stage->run(job, worker);
  }

  void wait_until_done(int64_t jobs) const {
    for (int spins = 0; done_.value.load(std::memory_order_acquire) < jobs;) {
      if (spins < kSpinsBeforeYielding) {
        ++spins;
        spin();
      } else {
        sched_yield();
      }
    }
  }

  Counter done_;
  const Plan& plan_;
  Arrays arrays_;
  double* seconds_;
  uint8_t* memory_;
  std::vector<Counter> claimed_;
};

}  // namespace

void run(const Plan& plan, const void* const* inputs, void* output, bool spreads_nan,
         double* seconds) {
  std::vector<std::atomic<bool>> has_nan(plan.images);
  Team team(plan, {inputs, output, has_nan.data()}, seconds);
  if (plan.threads == 1) {
    team.work(0);
  } else {
#pragma omp parallel num_threads(plan.threads) default(none) shared(team)
    team.work(omp_get_thread_num());
  }
  const Step& last = plan.program.steps.back();
  if (!spreads_nan || last.form == Form::kBytes) return;
  const auto& [rows, columns] = plan.extents.of_results.back();
  const int64_t size = last.channels * rows * columns;
  for (int64_t image = 0; image < plan.images; ++image) {
    if (!has_nan[image]) continue;
    std::fill_n(static_cast<float*>(output) + image * size, size,
                std::numeric_limits<float>::quiet_NaN());
  }
}

}  // namespace mxops::engine
