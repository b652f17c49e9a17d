#include "engine/cache.h"

#include <pthread.h>

#include <list>
#include <map>
#include <mutex>

namespace mxops::engine {
namespace {

// The models that were used least lately go, until the others' weights fit. The last few stay.
constexpr int64_t kMostBytes = int64_t{1} << 28;
constexpr size_t kLeastModels = 4;
// Beyond this, the plans of a model are made again as they are needed. That is quick.
constexpr int64_t kMostPlanBytes = int64_t{1} << 26;

using Key = std::vector<int64_t>;

struct Entry {
  uint64_t digest = 0;
  int64_t weight_bytes = 0;
  int64_t plan_bytes = 0;
  std::shared_ptr<const Numbers> numbers;
  std::map<Key, std::shared_ptr<const Packing>> packings;
  std::map<Key, std::shared_ptr<const Plan>> plans;
};

struct Cache {
  std::mutex mutex;
  std::list<Entry> entries;  // The latest first.

  Entry& entry_for(uint64_t digest) {
    const auto found = std::find_if(entries.begin(), entries.end(), [digest](const Entry& entry) {
      return entry.digest == digest;
    });
    if (found == entries.end()) {
      entries.emplace_front().digest = digest;
    } else {
      entries.splice(entries.begin(), entries, found);
    }
    return entries.front();
  }

  void trim() {
    int64_t bytes = 0;
    for (const Entry& entry : entries) bytes += entry.weight_bytes + entry.plan_bytes;
    for (; bytes > kMostBytes && entries.size() > kLeastModels; entries.pop_back()) {
      bytes -= entries.back().weight_bytes + entries.back().plan_bytes;
    }
  }
};

// Never destroyed, since a thread may still run at exit.
Cache*& the_cache() {
  static Cache* cache = [] {
    // The thread that held the lock does not exist in a child, and may have left things half done.
    pthread_atfork(nullptr, nullptr, [] {
      if (the_cache()->mutex.try_lock()) {
        the_cache()->mutex.unlock();
      } else {
        the_cache() = new Cache;
      }
    });
    return new Cache;
  }();
  return cache;
}

// Roughly: constants and offsets.
int64_t bytes_of(const Plan& plan) {
  int64_t floats = 0;
  for (const Step& step : plan.program.steps) {
    floats += (step.channels + kOverRead) * static_cast<int64_t>(4 + 4 * step.chain.size());
  }
  return floats * int64_t{sizeof(float)};
}

}  // namespace

Model stored_model(std::string_view text, Bytes numbers) {
  const uint64_t text_digest =
      digest_of({reinterpret_cast<const uint8_t*>(text.data()), static_cast<int64_t>(text.size())});
  return {text, text_digest, stated_digest(numbers, text_digest), [numbers] {
            check_digest(numbers);
            return std::vector<uint8_t>(numbers.data, numbers.data + numbers.size);
          }};
}

std::shared_ptr<const Plan> find_plan(const Model& model, const std::vector<Shape>& inputs,
                                      const Options& options) {
  const auto text = static_cast<int64_t>(model.text_digest);
  Key key{text, options.threads, static_cast<int64_t>(options.preference)};
  for (const Shape& each : inputs) {
    key.insert(key.end(), {each.images, each.channels, each.extent[0], each.extent[1]});
  }
  Cache& cache = *the_cache();
  const std::scoped_lock lock(cache.mutex);
  Entry& entry = cache.entry_for(model.digest);
  if (const auto found = entry.plans.find(key); found != entry.plans.end()) return found->second;

  const auto packings = [&](size_t step, const Method& method,
                            const std::function<Packing()>& pack) {
    auto& packing = entry.packings[{text, static_cast<int64_t>(step),
                                    static_cast<int64_t>(method.product), method.winograd}];
    if (!packing) {
      packing = std::make_shared<const Packing>(pack());
      entry.weight_bytes += packing->weights.size();
    }
    return packing;
  };
  std::shared_ptr<const Plan> plan;
  try {
    if (!entry.numbers) {
      entry.numbers = std::make_shared<const Numbers>(model.numbers());
      entry.weight_bytes += entry.numbers->size();
    }
    plan = std::make_shared<const Plan>(read_program(model.text), entry.numbers, inputs, options,
                                        packings);
  } catch (...) {
    if (entry.plans.empty()) cache.entries.pop_front();
    throw;
  }
  if (entry.plan_bytes > kMostPlanBytes + 2 * bytes_of(*plan)) {
    entry.plans.clear();
    entry.plan_bytes = 0;
  }
  entry.plan_bytes += bytes_of(*plan);
  entry.plans[key] = plan;
  cache.trim();
  return plan;
}

}  // namespace mxops::engine
