// The strided copy behind every rearrangement.
#include <numeric>

#include "kernels/elementwise.h"
#include "kernels/interleaved.h"
#include "kernels/loop_nest.h"
#include "kernels/registry.h"

namespace mxops {
namespace {

// Shorter lines leave too many of a shuffle's lanes empty. Many strands share a line's overhead.
constexpr int64_t shortest_line(int64_t strands) { return strands > kMaxUnrolledParts ? 7 : 8; }

constexpr int64_t kMaxPicks = 2048;

// The lanes that an unsigned integer is shuffled in. Only AVX-512 moves 16-bit lanes freely.
template <class S>
using Carrier = std::conditional_t<sizeof(S) >= (kVectorBytes == 64 ? 2 : 4), S, uint32_t>;

// A box as vectors see it. The `line` loop is vectorised. It is contiguous on one side, and on the
// other it alternates with the `strands` loops, if there are any.
struct Box {
  int64_t source_offset, target_offset;
  Loop line;
  LoopNest strands, outer;
};

// Takes the loops that step within one step of the line, on the side given by `stride`, as strands.
// They are of no use unless they fill that step.
bool split(const LoopNest& nest, const Loop* line, int64_t Loop::* stride, Box& box) {
  box.line = *line;
  box.strands = box.outer = {};
  LoopNest inside;
  for (const Loop& loop : nest) {
    if (&loop == line) continue;
    (0 < loop.*stride && loop.*stride < line->*stride ? inside : box.outer).append(loop);
  }
  for (int64_t step = line->*stride; step > 1;) {
    const Loop* next = std::find_if(inside.begin(), inside.end(), [&](const Loop& loop) {
      return loop.extent * loop.*stride == step;
    });
    if (next == inside.end()) return false;
    box.strands.append(*next);
    step = next->*stride;
  }
  return inside.count() == line->*stride;
}

// The largest number of elements that divides the start and the length of everything written.
int64_t row_alignment(const Box& box, int64_t written_per_step) {
  int64_t alignment = std::gcd(box.target_offset, box.line.extent * written_per_step);
  for (const Loop& loop : box.outer) alignment = std::gcd(alignment, loop.target_stride);
  return alignment;
}

// Strands are often planes of a few pages. Then the place to look ahead to is the next such group.
int64_t prefetch_distance(const Box& box, int64_t element_bytes) {
  constexpr int64_t kFitsCache = 256 << 10;
  const int64_t group_bytes = box.outer.begin()->source_stride * element_bytes;
  return kPageBytes < group_bytes && group_bytes < kFitsCache ? group_bytes : kPageBytes;
}

// Elements [first, last) of lines [first_line, last_line).
struct Share {
  int64_t first_line, last_line, first, last;
};

void share_lines(const Box& box, int threads, Callback<Share> move) {
  const int64_t lines = box.outer.count();
  const int64_t length = box.line.extent;
  threads = threads_for(lines * length * box.strands.count(), threads);
  const bool cut_lines = lines < 4L * threads;
  parallel_for(cut_lines ? length : lines, cut_lines ? kElementGrain : 1, threads,
               [&](int64_t begin, int64_t end) {
                 move(cut_lines ? Share{0, lines, begin, end} : Share{begin, end, 0, length});
               });
}

// Calls move(source, target, first, last) to copy [first, last) of every line.
template <class Move>
void for_each_line(const Box& box, int threads, Move move) {
  share_lines(box, threads, [move, &box](Share share) {
    const int64_t source_offset = box.source_offset;
    const int64_t target_offset = box.target_offset;
    box.outer.walk(share.first_line, share.last_line, [&](int64_t source, int64_t target) {
      move(source_offset + source, target_offset + target, share.first, share.last);
    });
  });
}

// Like for_each_vector(), for F strands. Many are too much code to repeat for a partial vector.
template <int F, class C, class Body>
void for_each_step(int64_t first, int64_t last, Body body) {
  if constexpr (F <= kMaxUnrolledParts) {
    for_each_vector<C>(first, last, body);
  } else {
    for (; first < last; first += kLanes<C>)
      body(first, std::min<int64_t>(last - first, kLanes<C>));
  }
}

constexpr int kMaxStrands = 16;
using Strands = std::array<int64_t, kMaxStrands>;

// Where each strand starts, on the side on which it is contiguous.
[[gnu::noinline]] Strands strand_offsets(const Box& box, bool in_source) {
  Strands offsets{};
  box.strands.walk(0, box.strands.count(), [&](int64_t source, int64_t target) {
    offsets[in_source ? target : source] = in_source ? source : target;
  });
  return offsets;
}

// F contiguous strands of the source become one interleaved line of the target.
template <class S, int F>
void gather_strands(const Call& call, const Box& box) {
  using C = Carrier<S>;
  std::array<int64_t, F> strands;
  std::copy_n(strand_offsets(box, true).begin(), F, strands.begin());
  const S* x = call.input<S>(0);
  const Output<S> output(call, row_alignment(box, F));
  const int64_t ahead = prefetch_distance(box, sizeof(S));
  for_each_line(box, call.threads, [=](int64_t source, int64_t target, auto first, auto last) {
    for_each_step<F, C>(first, last, [&](int64_t i, int count) {
      std::array<Vec<C>, F> parts;
      for_each_part<F>([&](int k) {
        prefetch_ahead(x + strands[k] + source + i, ahead);
        parts[k] = load<C>(x + strands[k] + source + i, count);
      });
      put_interleaved(output, target + i * F, parts, count);
    });
  });
}

// Streaming into several strands at once is slow, unless each store fills whole cache lines.
int64_t scatter_alignment(const Box& box, int64_t element_bytes) {
  int64_t alignment = row_alignment(box, 1);
  for (const Loop& loop : box.strands) alignment = std::gcd(alignment, loop.target_stride);
  return box.strands.count() == 1 || alignment * element_bytes % kLineBytes == 0 ? alignment : 1;
}

// One interleaved line of the source becomes F contiguous strands of the target.
template <class S, int F>
void scatter_strands(const Call& call, const Box& box) {
  using C = Carrier<S>;
  std::array<int64_t, F> strands;
  std::copy_n(strand_offsets(box, false).begin(), F, strands.begin());
  const S* x = call.input<S>(0);
  const Output<S> output(call, scatter_alignment(box, sizeof(S)));
  for_each_line(box, call.threads, [=](int64_t source, int64_t target, auto first, auto last) {
    for_each_step<F, C>(first, last, [&](int64_t i, int count) {
      const auto parts = load_interleaved<F, C>(x + source + i * F, count);
      for_each_part<F>([&](int k) { output.put(strands[k] + target + i, parts[k], count); });
    });
  });
}

// The line is the innermost loop of the source or of the target, whichever is longer. Returns
// whether there are shuffles for the box, and its lines are long enough for them.
template <class S>
bool move_by_shuffles(const Call& call, const LoopNest& nest, Box box) {
  const Loop* along_source = std::find_if(nest.begin(), nest.end(),
                                          [](const Loop& loop) { return loop.source_stride == 1; });
  const Loop* along_target = nest.end() - 1;
  const auto with_strands = [&](const Loop* line, int64_t Loop::* stride, auto move) {
    // Factors 1 to 4 and 8, and their products over two axes that are common with channels last.
    return split(nest, line, stride, box) && line->extent >= shortest_line(box.strands.count()) &&
           with_constant<1, 2, 3, 4, 8, 9, kMaxStrands>(box.strands.count(), move);
  };
  const bool can_gather = along_source != nest.end();
  const auto gather = [&] {
    return can_gather && with_strands(along_source, &Loop::target_stride, [&](auto f) {
             gather_strands<S, decltype(f)::value>(call, box);
           });
  };
  const auto scatter = [&] {
    return along_target->target_stride == 1 &&
           with_strands(along_target, &Loop::source_stride, [&](auto f) {
             box.outer.follow_source();
             scatter_strands<S, decltype(f)::value>(call, box);
           });
  };
  const bool source_is_longer = can_gather && along_source->extent >= along_target->extent;
  return source_is_longer ? gather() || scatter() : scatter() || gather();
}

// The innermost loops, as far as they fill a stretch of the target, become the strands.
void split_into_stretches(const LoopNest& nest, Box& box) {
  const Loop* line = nest.end() - 1;
  int64_t filled = 1;
  while (line != nest.begin() && line->target_stride == filled &&
         filled * line->extent <= kMaxPicks) {
    filled *= line->extent;
    --line;
  }
  box.line = *line;
  for (const Loop& loop : nest) {
    if (&loop != line) (&loop < line ? box.outer : box.strands).append(loop);
  }
  box.outer.follow_source();
}

// Where each element of a stretch of the target comes from. A stretch is `steps` of the line.
struct Picks {
  explicit Picks(const Box& box) : per_step(box.strands.count()) {
    const Loop line = box.line;
    while (line.target_stride == per_step && 2 * steps * per_step <= kMaxPicks) steps *= 2;
    const int64_t size = std::min(steps, line.extent) * per_step;
    box.strands.walk(0, box.strands.count(), [&](int64_t source, int64_t target) {
      offsets[target] = static_cast<int32_t>(source);
    });
    for (int64_t i = per_step; i < size; ++i) {
      offsets[i] = offsets[i - per_step] + static_cast<int32_t>(line.source_stride);
    }
    span = offsets[size - 1] + 1;
    sparsity = divide_up(span, size);
  }

  int64_t per_step;
  int64_t steps = 1;  // A power of two, which keeps the stretches aligned.
  int64_t span = 0;   // Of the source that a stretch reads.
  int64_t sparsity = 0;
  std::array<int32_t, kMaxPicks> offsets;
};

// Moves any box, element by element.
template <class S>
void move_by_table(const Call& call, const LoopNest& nest, Box box) {
  using C = Compute<S>;
  split_into_stretches(nest, box);
  const Picks picks(box);
  const Loop line = box.line;
  const int64_t per_step = picks.per_step;
  const int64_t steps = picks.steps;
  const int64_t span = picks.span;
  const int64_t sparsity = picks.sparsity;
  // A stretch that reads one block of the source jumps about in it, so the next is fetched whole.
  const bool is_compact = sparsity <= 4;
  const S* x = call.input<S>(0);
  const Output<S> output(call, std::gcd(row_alignment(box, per_step), steps * line.target_stride));
  for_each_line(box, call.threads, [=, &picks](auto source, auto target, auto first, auto last) {
    for (int64_t step = first; step < last; step += steps) {
      const S* from = x + source + step * line.source_stride;
      const int64_t length = std::min(steps, last - step) * per_step;
      for_each_vector<C>(0, length, [&](int64_t i, int count) {
        const int32_t* offsets = &picks.offsets[i];
        std::array<int32_t, kLanes<C>> padded{};
        if (count < kLanes<C>) {
          store(padded.data(), load<int32_t>(offsets, count), kLanes<C>);
          offsets = padded.data();
        }
        if (is_compact) {
          for (int64_t k = 0; k < sparsity; ++k) {
            prefetch_ahead(from, sizeof(S) * (span + i * sparsity + k * kLanes<C>));
          }
        } else {
          prefetch_ahead(from + offsets[0]);
        }
        output.put(target + step * line.target_stride + i, pick<C>(from, offsets), count);
      });
    }
  });
}

// First so many output elements are cleared. Each box is its source offset, target offset, rank
// and (extent, source stride, target stride) per loop, in falling order of target stride.
MXOPS_KERNEL(rearrange, Numbers, int64_t cleared, Integers boxes) {
  if (cleared > 0 && !call.outputs[0].add) {
    map_elements<S>(call, cleared, [] { return Vec<Compute<S>>{}; });
  }
  for (const int64_t* next = boxes.begin(); next < boxes.end();) {
    const Box box{next[0], next[1], {}, {}, {}};
    const int64_t* end = next + 3 + 3 * next[2];
    LoopNest nest;
    for (next += 3; next < end; next += 3) nest.append({next[0], next[1], next[2]});
    // A move needs only the elements' size, so types share the shuffles, which compile slowly.
    if (call.outputs[0].add || !move_by_shuffles<Bits<S>>(call, nest, box)) {
      move_by_table<S>(call, nest, box);
    }
  }
}

}  // namespace
}  // namespace mxops
