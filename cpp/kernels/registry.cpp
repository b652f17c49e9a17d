#include "kernels/registry.h"

#include <map>
#include <string_view>

namespace mxops {
namespace {

auto& kernels() {
  static std::map<std::pair<std::string_view, std::string_view>, Kernel> table;
  return table;
}

}  // namespace

void publish(const char* name, const char* dtype, Kernel kernel) {
  kernels()[{name, dtype}] = kernel;
}

}  // namespace mxops

const mxops::Kernel* mxops_find_kernel(const char* name, const char* dtype) {
  const auto found = mxops::kernels().find({name, dtype});
  return found == mxops::kernels().end() ? nullptr : &found->second;
}
