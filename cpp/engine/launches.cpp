// The kernels of mxops/ops/program.py, and of mxops/ops/first_format.py.
#include "engine/cache.h"
#include "engine/first_format.h"
#include "kernels/registry.h"

namespace mxops::engine {
namespace {

using Single = Types<float>;

// Its length, then its bytes, eight to a word.
Bytes bytes_in(Integers words) {
  return {reinterpret_cast<const uint8_t*>(words.data + 1), words[0]};
}

std::string_view text_in(Integers words) {
  return {reinterpret_cast<const char*>(bytes_in(words).data), static_cast<size_t>(words[0])};
}

std::vector<Shape> shapes_in(Integers list) {
  std::vector<Shape> shapes;
  for (const int64_t* each = list.begin(); each < list.end(); each += 4) {
    shapes.push_back({each[0], each[1], {each[2], each[3]}});
  }
  return shapes;
}

// It reads the inputs, then the numbers.
MXOPS_KERNEL(program, Single, Integers text, Integers shapes, int64_t size) {
  const std::vector<Shape> inputs = shapes_in(shapes);
  const Model model =
      stored_model(text_in(text), {call.input<uint8_t>(static_cast<int>(inputs.size())), size});
  run(*find_plan(model, inputs, {call.threads}), call.inputs.data(), call.output<void>(0), true,
      nullptr);
}

// It reads the inputs, then as many of the affine and the weights as have bytes. The program's
// numbers are the constants, that affine, and those weights in today's order. Since they have no
// digest, and may change in place, each call finds one.
MXOPS_KERNEL(first_format_program, Single, Integers text, Integers shapes, Integers constants,
             int64_t affine_bytes, int64_t weight_bytes, Integers layout) {
  const std::vector<Shape> inputs = shapes_in(shapes);
  const auto count = static_cast<int>(inputs.size());
  const std::array parts{bytes_in(constants), Bytes{call.input<uint8_t>(count), affine_bytes},
                         Bytes{call.input<uint8_t>(count + 1), weight_bytes}};
  const uint64_t text_digest = digest_of(bytes_in(text));
  uint64_t digest = text_digest;  // The same bytes are other weights in another layer.
  for (const Bytes& part : parts) digest = digest_of(part, digest);
  const auto join = [&] {
    std::vector<uint8_t> numbers;
    for (const Bytes& part : {parts[0], parts[1]})
      numbers.insert(numbers.end(), part.data, part.data + part.size);
    if (weight_bytes > 0) {
      const FirstLayout first{layout[0], layout[1], layout[2], layout[3],
                              static_cast<int>(layout[4])};
      append_weights(first, parts[2].data, numbers);
    }
    return numbers;
  };
  const Model model{text_in(text), text_digest, digest, join};
  run(*find_plan(model, inputs, {call.threads}), call.inputs.data(), call.output<void>(0), false,
      nullptr);
}

// The weights lie in a matrix of 32 to a row. Each `slice` of them has a scale.
MXOPS_KERNEL(first_format_weights, Single, int64_t size, int64_t slice, int bits, int first,
             int spacing) {
  constexpr int64_t kRow = 32;
  const FirstLayout layout{divide_up(size, kRow), 1, 1, kRow, bits};
  const auto* scale = call.input<float>(1);
  auto* weights = call.output<float>(0);
  for (int64_t row = 0, end = slice; row < layout.filters; ++row) {
    const auto codes = read_codes(layout, call.input<uint8_t>(0), row, 0);
    for (int64_t i = row * kRow; i < std::min(size, (row + 1) * kRow); ++i) {
      if (i == end) {
        end += slice;
        ++scale;
      }
      weights[i] = static_cast<float>(first + spacing * codes[i % kRow]) * *scale;
    }
  }
}

}  // namespace
}  // namespace mxops::engine
