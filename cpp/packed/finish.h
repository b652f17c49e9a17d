// From sums to the output: scale, bias, residual, clipping, and then codes or floats.
// No multiplication is fused with an addition, so every instruction set gives the same bits.
#pragma once

#include "packed/windows.h"

namespace mxops::packed {

// Writes a vector of filters for each pixel as a row of pixels for each filter.
inline void store_channels_first(const Layer& layer, const Windows& windows, const RunSums& values,
                                 int vector, float* to, int filters) {
  const int64_t pixels = layer.output_pixels();
  int64_t image = windows.first / pixels;
  int64_t place = windows.first % pixels;
  for (int done = 0; done < windows.count;) {
    const int lanes = lanes_left(std::min<int64_t>(windows.count - done, pixels - place));
    std::array<Words, kWidth> square;
#pragma GCC unroll 16
    for (int i = 0; i < kWidth; ++i) square[i] = values.of_pixel[done + i][vector];
    square = interleave(square);
    float* row = to + image * layer.all_filters() * pixels + place;
#pragma GCC unroll 16
    for (int i = 0; i < kWidth; ++i) {
      if (i < filters) store(row + i * pixels, bit_cast<Reals>(square[i]), lanes);
    }
    done += lanes;
    place += lanes;
    if (place == pixels) {
      place = 0;
      ++image;
    }
  }
}

// For one vector of the tile, whose `lanes` filters begin at `filter`. The forms and the lanes may
// be constants, which takes their branches out of the loop.
template <class ResidualForm, class OutputForm, class Lanes>
[[gnu::flatten, gnu::noinline]] void finish_vector(const Layer& layer, const Arrays& arrays,
                                                   const Windows& windows, RunSums& sums,
                                                   int vector, int64_t filter, Lanes lanes,
                                                   ResidualForm residual, OutputForm output) {
  const int64_t pitch = layer.all_filters();
  const Reals scale = load<float>(arrays.affine + filter, lanes);
  const Reals bias = load<float>(arrays.affine + pitch + filter, lanes);
  const Words common = sums.common[vector];
  const bool of_floats = layer.input.quantizer.is_float();
  const Coder of_residual(layer.residual.quantizer);
  const Coder of_output(layer.output.quantizer);
  const Reals low = splat(layer.low);
  const Reals high = splat(layer.high);
  const uint8_t* from = arrays.residual;
  uint8_t* to = arrays.output;

  int64_t index = windows.first * pitch + filter;
  for (int pixel = 0, count = windows.count; pixel < count; ++pixel, index += pitch) {
    Words& sum = sums.of_pixel[pixel][vector];
    Reals y =
        of_floats ? bit_cast<Reals>(sum) : convert<Reals>(bit_cast<Vec<int32_t>>(sum + common));
    y = y * scale + bias;
    if (residual == Form::kCodes) {
      y += of_residual.decode(load_codes(from + index, lanes));
    } else if (residual == Form::kChannelsLast) {
      y += load<float>(reinterpret_cast<const float*>(from) + index, lanes);
    }
    y = low > y ? low : y;
    y = high < y ? high : y;
    if (output == Form::kCodes) {
      store_codes(to + index, of_output.encode(y), lanes);
    } else if (output == Form::kChannelsLast) {
      store(reinterpret_cast<float*>(to) + index, y, lanes);
    } else {
      sum = bit_cast<Words>(y);
    }
  }
}

// Calls body(constant) with codes, the channels last, or else `Other`.
template <Form Other, class Body>
void with_constant(Form form, Body body) {
  if (form == Form::kCodes) {
    body(std::integral_constant<Form, Form::kCodes>{});
  } else if (form == Form::kChannelsLast) {
    body(std::integral_constant<Form, Form::kChannelsLast>{});
  } else {
    body(std::integral_constant<Form, Other>{});
  }
}

[[gnu::flatten, gnu::noinline]] inline void finish(const Layer& layer, const Arrays& arrays,
                                                   const Windows& windows, RunSums& sums,
                                                   int64_t filter, int filters) {
  for (int vector = 0; filters > 0; ++vector, filter += kWidth, filters -= kWidth) {
    const auto finish_as = [&](auto lanes, auto residual, auto output) {
      finish_vector(layer, arrays, windows, sums, vector, filter, lanes, residual, output);
    };
    if (filters < kWidth) {
      finish_as(filters, layer.residual.form, layer.output.form);
    } else {
      with_constant<Form::kAbsent>(layer.residual.form, [&](auto residual) {
        with_constant<Form::kChannelsFirst>(layer.output.form, [&](auto output) {
          finish_as(std::integral_constant<int, kWidth>{}, residual, output);
        });
      });
    }
    if (layer.output.form == Form::kChannelsFirst) {
      float* to = reinterpret_cast<float*>(arrays.output) + filter * layer.output_pixels();
      store_channels_first(layer, windows, sums, vector, to, lanes_left(filters));
    }
  }
}

// What finish() will touch for those filters: the residual, and the output.
inline std::array<Lines, 2> lines_to_finish(const Layer& layer, const Arrays& arrays,
                                            const Windows& windows, int64_t filter) {
  const auto lines = [&](const Activations& each, const uint8_t* array) -> Lines {
    const int64_t bytes = each.element_bytes();
    if (each.form == Form::kAbsent) return {};
    if (each.form != Form::kChannelsFirst) {
      return {array + (windows.first * layer.all_filters() + filter) * bytes, windows.count,
              layer.all_filters() * bytes, kTileFilters * bytes};
    }
    const int64_t pixels = layer.output_pixels();
    const int64_t plane = windows.first / pixels * layer.all_filters() + filter;
    return {array + (plane * pixels + windows.first % pixels) * bytes, kTileFilters, pixels * bytes,
            windows.count * bytes};
  };
  return {lines(layer.residual, arrays.residual), lines(layer.output, arrays.output)};
}

}  // namespace mxops::packed
