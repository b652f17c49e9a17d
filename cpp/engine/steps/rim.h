// On a map of 7x7, a sixth of a 3x3 layer's products are with the zeros of the border.
#pragma once

#include <optional>

#include "engine/arena.h"
#include "engine/packing.h"

namespace mxops::engine {

// Multiplies a whole image, and leaves those products out for a tile of pixels on each side.
class Rim {
 public:
  // Nothing, unless that gains. The panels are those of the packing.
  static std::optional<Rim> of(const Layout& input, const Axes<Window>& windows,
                               Axes<int64_t> output, const Packing& packing,
                               const std::vector<Panel>& panels);

  // Like `multiply`. It needs as much room again after the sums.
  void multiply_image(int64_t panel, const uint8_t* const* corners, uint8_t* sums,
                      Ahead& ahead) const;

 private:
  struct Group {
    std::vector<int64_t> pixels;
    std::vector<Panel> panels;
    std::vector<std::vector<Range>> runs;  // That the panels point to.
  };

  std::vector<Group> groups_;
  int64_t pixels_ = 0;
};

}  // namespace mxops::engine
