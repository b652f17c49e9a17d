// A formula as one of MXNet's cached graphs. Running it only pushes work: nothing waits.
#pragma once

#include <mutex>

#include "host/plan.h"

namespace mxops {

class CachedGraph {
 public:
  // The graph's inputs come from `feeds`, in order, and its first outputs go to `results`.
  CachedGraph(std::string json, std::vector<View> feeds, std::vector<View> results)
      : json_(std::move(json)), feeds_(std::move(feeds)), results_(std::move(results)) {}
  CachedGraph(const CachedGraph&) = delete;
  CachedGraph& operator=(const CachedGraph&) = delete;
  ~CachedGraph();

  // A result whose slot is null is dropped. `adds` says by slot which are added to.
  void run(const Slots& slots, const std::array<bool, kSlots>& adds, uint64_t seed);

 private:
  void create();

  std::string json_;
  std::vector<View> feeds_, results_;
  std::mutex mutex_;  // MXNet's threads for Custom operators share the graph.
  CachedOpHandle cached_op_ = nullptr;
};

}  // namespace mxops
