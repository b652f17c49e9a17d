// For clang-tidy alone, which ships no OpenMP header and cannot parse GCC's.
#pragma once

extern "C" {
int omp_get_max_threads();
int omp_get_num_threads();
int omp_get_thread_num();
}
