// The kernels of mxops/ops/packed.py.
#include "kernels/registry.h"
#include "packed/convolve.h"
#include "packed/pooling.h"

namespace mxops::packed {
namespace {

// Below so many products of words, waking the other threads costs more than they save.
constexpr int64_t kParallelProducts = 1 << 18;

using Single = Types<float>;

Axis axis_of(Integers list) { return {list[0], list[1], list[2], list[3], list[4], list[5]}; }

Coding coding_of(Integers list) {
  return {static_cast<int>(list[0]), static_cast<int>(list[1]), static_cast<int>(list[2])};
}

// The list is a coding and the gain.
Quantizer quantizer_of(Integers list, float step) {
  return {coding_of(list), static_cast<float>(list[3]), step};
}

void convolve_and_pool(Layer layer, Arrays arrays, const Pooling& pooling, uint8_t* unpooled,
                       int threads) {
  uint8_t* output = std::exchange(arrays.output, unpooled);
  if (pooling.to_channels_first) layer.output.form = Form::kChannelsLast;
  convolution_for(layer)(layer, arrays, threads);
  if (layer.output.form == Form::kCodes) {
    pool(pooling, arrays.images, layer.all_filters(), unpooled, output, threads);
  } else {
    pool(pooling, arrays.images, layer.all_filters(), reinterpret_cast<const float*>(unpooled),
         reinterpret_cast<float*>(output), threads);
  }
}

// The batch is taken `images_at_once`. The scratch has the staged input, and from `unpooled_at` on
// what is yet to be pooled. Without pooling, its axes are empty lists.
MXOPS_KERNEL(packed_layer, Single, int64_t images, int64_t images_at_once, bool is_depthwise,
             int64_t groups, int64_t channels, int64_t filters, Integers rows, Integers columns,
             Integers weights, Form data_form, Integers data_levels, float data_step,
             int padding_level, Form residual_form, Integers residual_levels, float residual_step,
             float low, float high, Form output_form, Integers output_levels, float output_step,
             Integers pool_rows, Integers pool_columns, int64_t unpooled_at) {
  const Layer layer{groups,
                    channels,
                    filters,
                    axis_of(rows),
                    axis_of(columns),
                    coding_of(weights),
                    {data_form, quantizer_of(data_levels, data_step)},
                    {residual_form, quantizer_of(residual_levels, residual_step)},
                    {output_form, quantizer_of(output_levels, output_step)},
                    padding_level,
                    low,
                    high,
                    is_depthwise};
  const bool pools = pool_rows.size > 0;
  const Pooling pooling = pools ? Pooling{axis_of(pool_rows), axis_of(pool_columns),
                                          output_form == Form::kChannelsFirst}
                                : Pooling{layer.rows, layer.columns};
  const int64_t inputs = layer.input_pixels() * layer.all_channels();
  const int64_t sums = layer.output_pixels() * layer.all_filters();
  const int64_t outputs = pooling.rows.output * pooling.columns.output * layer.all_filters();

  for (int64_t image = 0; image < images; image += images_at_once) {
    Arrays arrays{std::min(images_at_once, images - image),
                  call.input<uint8_t>(0) + image * inputs * layer.input.element_bytes(),
                  call.input<Word>(1),
                  call.input<float>(2),
                  nullptr,
                  call.output<uint8_t>(0) + image * outputs * layer.output.element_bytes(),
                  static_cast<Word*>(call.scratch)};
    if (residual_form != Form::kAbsent) {
      arrays.residual = call.input<uint8_t>(3) + image * sums * layer.residual.element_bytes();
    }
    const int64_t work =
        arrays.images * sums * ((is_depthwise ? layer.taps() : words_of_filter(layer)) + kWidth);
    const int threads = work < kParallelProducts ? 1 : call.threads;
    if (pools) {
      convolve_and_pool(layer, arrays, pooling, static_cast<uint8_t*>(call.scratch) + unpooled_at,
                        threads);
    } else {
      convolution_for(layer)(layer, arrays, threads);
    }
  }
}

MXOPS_KERNEL(packed_pool, Single, int64_t images, int64_t channels, Integers rows,
             Integers columns) {
  const Pooling pooling{axis_of(rows), axis_of(columns)};
  const int64_t size = images * pooling.rows.input * pooling.columns.input * channels;
  pool(pooling, images, channels, call.input<float>(0), call.output<float>(0),
       threads_for(size, call.threads));
}

MXOPS_KERNEL(packed_encode, Single, int64_t pixels, int64_t channels, Integers levels, float step) {
  const Coder coder(quantizer_of(levels, step));
  const auto* data = call.input<float>(0);
  const auto* affine = call.input<float>(1);
  auto* codes = call.output<uint8_t>(0);
  const int threads = threads_for(pixels * channels, call.threads);
  parallel_for(pixels, 1, threads, [=](int64_t begin, int64_t end) {
    for (int64_t start = begin * channels; start < end * channels; start += channels) {
      for_each_vector<float>(0, channels, [&](int64_t i, int lanes) {
        const Reals x = load<float>(data + start + i, lanes) * load<float>(affine + i, lanes) +
                        load<float>(affine + channels + i, lanes);
        store_codes(codes + start + i, coder.encode(x), lanes);
      });
    }
  });
}

// The weights lie in a matrix of 32 to a row. Each `slice` of them has a scale.
MXOPS_KERNEL(packed_weights, Single, int64_t size, int64_t slice, Integers weights) {
  const Coding coding = coding_of(weights);
  const Coder coder(Quantizer{coding});
  const auto* matrix = call.input<Word>(0);
  const auto* scales = call.input<float>(1);
  auto* output = call.output<float>(0);
  const int64_t rows = divide_up(size, kWordBits);
  parallel_for(
      rows, kTileFilters, threads_for(size, call.threads), [=](int64_t begin, int64_t end) {
        for (int64_t row = begin; row < end; row += kWidth) {
          const auto quads =
              interleave(read_codes(filters_at(matrix, rows, coding.bits, row), 0, 0, coding.bits));
          const auto* codes = reinterpret_cast<const uint8_t*>(quads.data());
          const int64_t first = row * kWordBits;
          const int64_t last = std::min(size, first + int64_t{kWidth} * kWordBits);
          for (int64_t start = first, index = first / slice; start < last;
               start = ++index * slice) {
            const int64_t stop = std::min(last, (index + 1) * slice);
            for_each_vector<float>(start, stop, [&](int64_t i, int lanes) {
              const Reals values = coder.decode(load_codes(codes + (i - first), lanes));
              store(output + i, values * scales[index], lanes);
            });
          }
        }
      });
}

}  // namespace
}  // namespace mxops::packed
