// Which builds of the kernels this processor can run. compiler_flags.py has the flags of each.
#pragma once

#include <string_view>

#ifdef __x86_64__
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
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
  if (instruction_set == "avxvnni") {  // Nor can they ask about this.
    unsigned features = 0;
    unsigned unused = 0;
    __get_cpuid_count(7, 1, &features, &unused, &unused, &unused);
    return avx2 && (features >> 4 & 1) != 0;
  }
  if (instruction_set == "amx") {  // The system has to save the tiles, too.
    constexpr int kSavedStates = 0x1021;
    constexpr int kTileData = 18;
    unsigned long states = 0;
    return popcnt && syscall(SYS_arch_prctl, kSavedStates, &states) == 0 &&
           (states >> kTileData & 1) != 0;
  }
#endif
  return instruction_set == "baseline";
}

// Of those with AVX-512. Zen 3 is of the same family.
inline bool is_zen4() {
#ifdef __x86_64__
  unsigned signature = 0;
  unsigned unused = 0;
  __get_cpuid(1, &signature, &unused, &unused, &unused);
  return __builtin_cpu_is("amd") && (signature >> 8 & 0xf) + (signature >> 20 & 0xff) == 0x19;
#else
  return false;
#endif
}

}  // namespace mxops
