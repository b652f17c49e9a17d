// Which builds of the kernels this processor can run. compiler_flags.py has the flags of each.
#pragma once

#include <string_view>

namespace mxops {

inline bool cpu_supports(std::string_view instruction_set) {
#ifdef __x86_64__
  // Every processor with AVX2 has F16C, which older compilers cannot ask about.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (instruction_set == "avx2") return avx2;
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") &&
                      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("bmi2");
  if (instruction_set == "avx512") return avx512;
  if (instruction_set == "avx512vnni") {
    return avx512 && __builtin_cpu_supports("avx512vnni") &&
           __builtin_cpu_supports("avx512vpopcntdq");
  }
#endif
  return instruction_set == "baseline";
}

}  // namespace mxops
