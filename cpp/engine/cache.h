// Keeps what is prepared, by the digest of its numbers. A caller has no object to keep it in.
#pragma once

#include "engine/plan.h"

namespace mxops::engine {

// A program's text and numbers. `numbers` is called only the first time.
struct Model {
  std::string_view text;
  uint64_t text_digest;
  uint64_t digest;
  std::function<std::vector<uint8_t>()> numbers;
};

// From numbers that have a header.
Model stored_model(std::string_view text, Bytes numbers);

std::shared_ptr<const Plan> find_plan(const Model& model, const std::vector<Shape>& inputs,
                                      const Options& options);

}  // namespace mxops::engine
