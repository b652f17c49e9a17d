#include "engine/engine.h"

#include "engine/cache.h"

namespace mxops::engine {
namespace {

template <class Body>
const char* cause_of_refusal(const Body& body) {
  thread_local std::string cause;
  try {
    body();
    return nullptr;
  } catch (const std::invalid_argument& error) {
    cause = error.what();
    return cause.c_str();
  } catch (const std::bad_alloc&) {
    return "out of memory";
  }
}

std::string_view text_of(const MxopsProgram& program) {
  return {program.text, static_cast<size_t>(program.text_size)};
}

std::vector<Shape> shapes_of(const MxopsProgram& program) {
  require(program.input_count > 0, "a program needs an input");
  std::vector<Shape> shapes;
  for (const int64_t* each = program.shapes; each < program.shapes + 4 * program.input_count;
       each += 4) {
    require(*std::min_element(each, each + 4) > 0, "an input is empty");
    size_of(each[0], each[1], each[2], each[3]);
    shapes.push_back({each[0], each[1], {each[2], each[3]}});
  }
  return shapes;
}

MxopsStep describe(const Program& program, const Extents& extents, size_t index) {
  const Step& step = program.steps[index];
  const auto& [rows, columns] = extents.of_results[index];
  MxopsStep facts{step.channels_written(), rows, columns, 0, 0, step.weights.bits,
                  step.weights.offset,     "",   0};
  if (step.source == Source::kRows) facts.weight_count = size_of(step.groups, step.channels);
  if (!step.is_layer()) return facts;
  const Filters filters(step, program.tensors[step.tensor]);
  const bool is_transposed = step.source == Source::kTranspose;
  const auto& pixels = is_transposed ? extents.of_tensors[step.tensor] : extents.of_sources[index];
  facts.weight_count = size_of(filters.stored_count(), filters.stored_length());
  const bool overflows =
      __builtin_mul_overflow(facts.weight_count, pixels[0] * pixels[1], &facts.products);
  require(!overflows, "an array would be too large");
  return facts;
}

}  // namespace
}  // namespace mxops::engine

using namespace mxops::engine;

uint64_t mxops_engine_digest(const uint8_t* bytes, int64_t size) {
  return digest_of({bytes, size});
}

const char* mxops_engine_describe(const MxopsProgram* program, MxopsStep* steps, int64_t* count) {
  return cause_of_refusal([&] {
    const Program read = read_program(text_of(*program));
    const Extents extents = find_extents(read, shapes_of(*program));
    const auto all = static_cast<int64_t>(read.steps.size());
    for (int64_t i = 0; i < std::min(*count, all); ++i) steps[i] = describe(read, extents, i);
    *count = all;
  });
}

const char* mxops_engine_run(const MxopsProgram* program, const MxopsCall* call, MxopsStep* steps) {
  return cause_of_refusal([&] {
    const Options options{static_cast<int>(call->threads),
                          static_cast<Preference>(call->preference)};
    const Model model = stored_model(text_of(*program), {call->numbers, call->numbers_size});
    const auto plan = find_plan(model, shapes_of(*program), options);
    std::vector<double> seconds(steps != nullptr ? plan->program.steps.size() : 0);
    run(*plan, call->inputs, call->output, true, steps != nullptr ? seconds.data() : nullptr);
    for (size_t i = 0; steps != nullptr && i < seconds.size(); ++i) {
      steps[i] = describe(plan->program, plan->extents, i);
      if (plan->program.steps[i].is_layer()) steps[i].method = plan->methods[i].name();
      steps[i].seconds = seconds[i];
    }
  });
}
