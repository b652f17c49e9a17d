// Runs a step's instructions on a block of values that stays in registers throughout.
#include "engine/vector/lanes.h"

namespace mxops::engine {
namespace {

constexpr int kBlockVectors = kRegisters / 2;

// exp(x) - 1, to a few units in the last place. It is finite, whatever x is, but keeps NaN.
Reals exp_less_one(Reals x) {
  x = smaller(splat(87.0F), larger(splat(-87.0F), x));
  const Reals doublings = round_small(x * 0x1.715476p0F);
  const Reals rest = x - doublings * 0x1.62e4p-1F - doublings * 0x1.7f7d1cp-20F;
  Reals series = splat(1.0F / 5040);
  for (const float factorial : {720.0F, 120.0F, 24.0F, 6.0F, 2.0F, 1.0F}) {
    series = series * rest + 1 / factorial;
  }
  const auto power = bit_cast<Reals>((bit_cast<Words>(to_nearest(doublings)) + 127) << 23);
  return series * rest * power + (power - 1);
}

// Out of line, so that the common instructions keep their registers.
[[gnu::noinline]] void apply_function(const Action& action, Reals* values, int count) {
  for (Reals* x = values; x < values + count; ++x) {
    if (action.operation == Operation::kSigmoid) {
      *x = 1 / (2 + exp_less_one(-*x));
    } else if (action.operation == Operation::kTanh) {
      const Reals grown = exp_less_one(*x + *x);
      *x = grown / (grown + 2);
    } else {
      const auto last = static_cast<float>(action.last_index);
      const Ints indices = to_nearest(smaller(larger(*x, Reals{}), splat(last)));
      for (int lane = 0; lane < kWidth; ++lane) (*x)[lane] = action.first[indices[lane]];
    }
  }
}

// Where some pixels of a chain's values go.
struct Route {
  const Workspace* space;
  Span span;       // In the tensors.
  int64_t stride;  // In their pixels.
  int64_t source_channel;
  int64_t channel;
  int lanes;  // In the last vector.
};

// What a block needs to know, besides its actions.
struct Position {
  uint8_t* slots;
  int64_t pixel;    // In the route.
  int64_t channel;  // Of the source.
  int lanes;
};

template <class V = Reals>
V vector_of(const void* list, int64_t vector) {
  return read<V>(static_cast<const uint8_t*>(list) + vector * kVectorBytes);
}

// Its functions take the values as an argument, since GCC would keep a member in memory.
template <int Count, int Vectors>
struct Block {
  using Values = std::array<Reals, size_t{Count} * Vectors>;
  using Indices = std::make_index_sequence<size_t{Count} * Vectors>;

  // Replaces each value by function(value, pixel, vector).
  template <class Function, size_t... Index>
  static void change(Values& x, Function function, std::index_sequence<Index...> /*all*/) {
    ((x[Index] = function(x[Index], Index / Vectors, Index % Vectors)), ...);
  }

  template <class Function>
  static void change(Values& x, Function function) {
    change(x, function, Indices{});
  }

  static void load(Values& x, const uint8_t* values, int64_t pitch, bool are_integers) {
    if (are_integers) {
      change(x, [=](Reals /*x*/, int64_t p, int64_t v) {
        return to_reals(vector_of<Ints>(values + p * pitch, v));
      });
    } else {
      change(x,
             [=](Reals /*x*/, int64_t p, int64_t v) { return vector_of(values + p * pitch, v); });
    }
  }

  static void run(Values& x, const Action& action, const Pixels& cursor, Position at) {
    const float* a = action.first + at.channel;
    const float* b = action.second + at.channel;
    const auto kept = [&] {
      return Pixels{at.slots + action.slot * kSlotBytes, int64_t{Vectors} * kVectorBytes};
    };
    const auto tensor = [&] { return Pixels{cursor.at(at.pixel, 0), cursor.pitch}; };
    switch (action.operation) {
      case Operation::kEncode:
        return encode(x, action, tensor(), at);
      case Operation::kStore:
        return store(x, tensor(), at.lanes);
      case Operation::kScale:
        return change(x, [=](Reals y, int64_t /*p*/, int64_t v) {
          return fused(y, vector_of(a, v), vector_of(b, v));
        });
      case Operation::kDivide:
        return change(x, [=](Reals y, int64_t /*p*/, int64_t v) { return y / vector_of(a, v); });
      case Operation::kClip:
        return change(x, [=](Reals y, int64_t /*p*/, int64_t v) {
          return smaller(vector_of(b, v), larger(vector_of(a, v), y));
        });
      case Operation::kLeak:
        return change(
            x, [=](Reals y, int64_t /*p*/, int64_t v) { return y < 0 ? y * vector_of(a, v) : y; });
      case Operation::kRound:
        return change(x, [](Reals y, int64_t /*p*/, int64_t /*v*/) { return round_small(y); });
      case Operation::kSign:
        return change(x, [](Reals y, int64_t /*p*/, int64_t /*v*/) {
          return y >= 0 ? splat(1.0F) : splat(-1.0F);
        });
      case Operation::kAdd:
        return combine(x, action, tensor(), at.channel, [=](Reals y, Reals other, int64_t v) {
          return fused(other, vector_of(a, v), y);
        });
      case Operation::kMultiply:
        return combine(x, action, tensor(), at.channel,
                       [](Reals y, Reals other, int64_t /*v*/) { return y * other; });
      case Operation::kKeep:
        return store(x, kept(), kWidth);
      case Operation::kRecall:
        return load(x, kept().first, kept().pitch, false);
      case Operation::kAddKept:
        return change(x, [a, from = kept()](Reals y, int64_t p, int64_t v) {
          return fused(vector_of(from.at(p, 0), v), vector_of(a, v), y);
        });
      case Operation::kMultiplyKept:
        return change(x, [from = kept()](Reals y, int64_t p, int64_t v) {
          return y * vector_of(from.at(p, 0), v);
        });
      default:
        store(x, kept(), kWidth);
        apply_function(action, reinterpret_cast<Reals*>(kept().first), Count * Vectors);
        return load(x, kept().first, kept().pitch, false);
    }
  }

  template <class Function>
  static void combine(Values& x, const Action& action, Pixels from, int64_t channel,
                      Function function) {
    if (action.place.storage == Storage::kFloats) {
      change(x, [=](Reals y, int64_t p, int64_t v) {
        return function(y, vector_of(from.at(p, 0), v), v);
      });
    } else {
      const int32_t* zero = action.zero + channel;
      change(x, [=](Reals y, int64_t p, int64_t v) {
        return function(y, read_levels(Storage::kBytes, from.at(p, v * kWidth), zero + v * kWidth),
                        v);
      });
    }
  }

  static void store(Values& x, Pixels to, int lanes) {
    change(x, [=](Reals y, int64_t p, int64_t v) {
      if constexpr (Vectors == 1) {
        write_reals(to.at(p, 0), y, lanes);
      } else {
        write(to.at(p, v * kVectorBytes), y);
      }
      return y;
    });
  }

  static void encode(Values& x, const Action& action, Pixels to, Position at) {
    const float* scale = action.first + at.channel;
    const float* shift = action.second + at.channel;
    const float* limit = action.limit + at.channel;
    const auto level = [=](Reals y, int64_t v) {
      return fused(y, vector_of(scale, v), vector_of(shift, v));
    };
    if (action.place.storage == Storage::kBits) {
      // Read once, since the compiler cannot know that no store changes them.
      const auto all = [](const float* list) {
        std::array<Reals, Vectors> vectors;
        repeat<Vectors>([&](int64_t v) { vectors[v] = vector_of(list, v); });
        return vectors;
      };
      const auto scales = all(scale);
      const auto shifts = all(shift);
      const auto limits = all(limit);
      change(x, [&, to](Reals y, int64_t p, int64_t v) {
        write_bits(to.at(p, v * kWidth / 8), fused(y, scales[v], shifts[v]), limits[v]);
        return y;
      });
    } else if (const int upper = action.upper_code; upper != 0) {
      const auto code = [=](Reals y, int64_t v) {
        return (level(y, v) >= vector_of(limit, v)) & upper;
      };
      write_bytes(x, to, at.lanes, code, [](int64_t /*v*/) { return Ints{}; });
    } else {
      const auto code = [=](Reals y, int64_t v) {
        return to_nearest(smaller(vector_of(limit, v), level(y, v)));
      };
      write_bytes(x, to, at.lanes, code, [zero = action.zero + at.channel](int64_t v) {
        return vector_of<Ints>(zero, v);
      });
    }
  }

  // Four vectors give one of bytes. Their halves are made in turn, so that few constants are needed
  // at a time.
  template <class Code, class Zero>
  static void write_bytes(const Values& x, Pixels to, int lanes, Code code, Zero zero) {
    constexpr int kGroups = divide_up(int64_t{Count} * Vectors, 4);
    const auto half = [&x, code, zero](int64_t group, int64_t first) {
      const auto at = [&](int64_t i) { return code(x[(4 * group + i) % x.size()], i % Vectors); };
      return halved(at(first), at(first + 1)) +
             halved(zero(first % Vectors), zero((first + 1) % Vectors));
    };
    std::array<Shorts, kGroups> lower;
    std::array<Words, kGroups> bytes;
    repeat<kGroups>([&](int64_t group) { lower[group] = half(group, 0); });
    repeat<kGroups>([&](int64_t group) { bytes[group] = narrowed(lower[group], half(group, 2)); });
    repeat<kGroups>([&](int64_t group) {
      write_codes<Vectors, std::min(Count, 4 / Vectors)>(to.at(group * 4 / Vectors, 0), to.pitch,
                                                         bytes[group], lanes);
    });
  }
};

// For some pixels of the route. The last block overlaps the one before it.
template <int Count, int Vectors>
[[gnu::flatten, gnu::noinline]] void run_blocks(const Chain& chain, const Route& route,
                                                int64_t begin, int64_t end, const uint8_t* values,
                                                int64_t pitch) {
  const Chain ours = chain;
  const Pixels* cursors = route.space->cursors;
  Position at{route.space->slots, 0, route.source_channel, route.lanes};
  for (int64_t next = begin; next < end; next += Count) {
    at.pixel = std::min(next, end - Count);
    typename Block<Count, Vectors>::Values x{};
    Block<Count, Vectors>::load(x, values + at.pixel * pitch, pitch, ours.takes_integers);
    const Pixels* cursor = cursors;
    for (const Action* action = ours.begin; action < ours.end; ++action, ++cursor) {
      Block<Count, Vectors>::run(x, *action, *cursor, at);
    }
  }
}

template <int Count, int Vectors>
void run_pixels(const Chain& chain, const Route& route, const uint8_t* values, int64_t pitch,
                int64_t begin = 0) {
  const int64_t left = route.span.count - begin;
  const int64_t end = route.span.count - (chain.overwrites || left < Count ? left % Count : 0);
  if (begin < end) run_blocks<Count, Vectors>(chain, route, begin, end, values, pitch);
  if constexpr (Count > 1) {
    if (end < route.span.count)
      run_pixels<(Count > 4 ? 4 : 1), Vectors>(chain, route, values, pitch, end);
  }
}

void set_cursors(const Chain& chain, const Route& route) {
  const Span& span = route.span;
  Pixels* cursor = route.space->cursors;
  for (const Action* action = chain.begin; action < chain.end; ++action, ++cursor) {
    if (!action->has_place) continue;
    const Place& place = action->place;
    *cursor = {route.space->at(place, span.image, span.row, span.column) +
                   bytes_of(place.storage, route.channel),
               place.pixel * route.stride};
  }
}

void run_channels(const Chain& chain, Route& route, int64_t count, const uint8_t* values,
                  int64_t pitch) {
  while (count > 0) {
    set_cursors(chain, route);
    int64_t taken = kWidth;
    route.lanes = static_cast<int>(std::min(count, kWidth));
    if (count >= kPanelVectors * kWidth) {
      taken *= kPanelVectors;
      run_pixels<kBlockVectors / kPanelVectors, kPanelVectors>(chain, route, values, pitch);
    } else if (count >= 2 * kWidth) {
      taken *= 2;
      run_pixels<kBlockVectors / 2, 2>(chain, route, values, pitch);
    } else {
      run_pixels<kBlockVectors / 2, 1>(chain, route, values, pitch);
    }
    route.source_channel += taken;
    route.channel += taken;
    values += taken * sizeof(float);
    count -= taken;
  }
}

// As if each 16 pixels were one, with 16 times the channels.
void finish_flat(const Chain& chain, const Workspace& space, const Span& span,
                 const uint8_t* values) {
  const int64_t whole = span.count / kMostLanes;
  const int64_t channels = chain.channels * kMostLanes;
  const int64_t pitch = channels * int64_t{sizeof(float)};
  Route route{&space, {span.image, span.row, span.column, whole}, kMostLanes, 0, 0, 0};
  run_channels(chain, route, channels, values, pitch);
  route = {&space, {span.image, span.row, span.column + whole * kMostLanes, 1}, 1, 0, 0, 0};
  run_channels(chain, route, span.count % kMostLanes * chain.channels, values + whole * pitch, 0);
}

}  // namespace

void finish(const Chain& chain, const Workspace& space, const Span& span, Range channels,
            const void* values, int64_t pitch) {
  const auto* bytes = static_cast<const uint8_t*>(values);
  const auto [tall, wide] = chain.spread;
  if (chain.is_flat && pitch == chain.channels && channels.size() == pitch) {
    finish_flat(chain, space, span, bytes);
    return;
  }
  pitch *= sizeof(float);
  if (tall * wide == 1) {
    Route route{
        &space, {span.image, span.row, span.column, span.count}, 1, channels.begin, channels.begin,
        0};
    run_channels(chain, route, channels.size(), bytes, pitch);
    return;
  }
  for (int64_t first = channels.begin; first < channels.end;) {
    const int64_t phase = first / chain.channels;
    const int64_t end = std::min(channels.end, (phase + 1) * chain.channels);
    const int64_t row = span.row * tall + phase / wide;
    const int64_t column = span.column * wide + phase % wide;
    // A transposed convolution may end in the middle of a source's pixel.
    const int64_t count = std::min(span.count, divide_up(chain.extent[1] - column, wide));
    if (row < chain.extent[0]) {
      Route route{&space, {span.image, row, column, count}, wide, first, first % chain.channels, 0};
      run_channels(chain, route, end - first, bytes + (first - channels.begin) * sizeof(float),
                   pitch);
    }
    first = end;
  }
}

}  // namespace mxops::engine
