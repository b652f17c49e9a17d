// Which builds of the kernels this processor can run. compiler_flags.py has the flags of each.
#pragma once

#include <string_view>

#ifdef __x86_64__
#include <cpuid.h>
#endif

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
  const bool vnni = avx512 && __builtin_cpu_supports("avx512vnni");
  if (instruction_set == "avx512vnni") return vnni;
  const bool popcnt = vnni && __builtin_cpu_supports("avx512vpopcntdq");
  if (instruction_set == "avx512popcnt") return popcnt;
  // Nor about these two.
  unsigned eax = 0;
  unsigned edx = 0;
  unsigned other = 0;
  __get_cpuid_count(7, 1, &eax, &other, &other, &other);
  __get_cpuid_count(7, 0, &other, &other, &other, &edx);
  if (instruction_set == "avxvnni") return avx2 && (eax >> 4 & 1) != 0;
  if (instruction_set == "amx") return popcnt && (edx >> 24 & 3) == 3;
#endif
  return instruction_set == "baseline";
}

}  // namespace mxops
