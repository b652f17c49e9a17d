"""How kernels are compiled. setup.py runs this file too, so it imports nothing."""

AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mbmi2"]
AVX512_VNNI = [*AVX512, "-mavx512vnni"]
AVX512_POPCNT = [*AVX512_VNNI, "-mavx512vpopcntdq"]
INSTRUCTION_SETS = {
    "baseline": [],
    "avx2": AVX2,
    "avxvnni": [*AVX2, "-mavxvnni"],
    "avx512": AVX512,
    "avx512vnni": AVX512_VNNI,
    "avx512popcnt": AVX512_POPCNT,
    "amx": [*AVX512_POPCNT, "-mamx-tile", "-mamx-int8"],
}
"""From the slowest to the fastest."""
EXTENDED = {"avxvnni": "avx2", **dict.fromkeys(("avx512vnni", "avx512popcnt", "amx"), "avx512")}
"""Only the engine gains from these sets. All else runs as in the one that they extend."""

COMMON_FLAGS = ["-std=c++17", "-O2", "-g0", "-Wall", "-Wextra", "-fvisibility=hidden", "-fopenmp"]
# A multiplication and an addition are fused only where the code asks for it.
KERNEL_FLAGS = ["-ffp-contract=off", "-fno-math-errno"]
