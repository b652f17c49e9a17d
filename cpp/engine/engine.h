// The engine's C interface. mxops/_runtime/engine.py has its twins.
//
// A function returns null, or the cause of a refusal, which is valid until the thread's next call.
#pragma once

#include <cstdint>

extern "C" {

struct MxopsProgram {
  const char* text;
  int64_t text_size;
  int64_t input_count;
  const int64_t* shapes;  // Images, channels, rows and columns, for each input.
};

struct MxopsStep {
  int64_t channels;
  int64_t rows;
  int64_t columns;
  int64_t products;  // For one image.
  int64_t weight_count;
  int64_t weight_bits;
  int64_t weight_offset;
  // These two are known once it has run.
  const char* method;
  double seconds;
};

struct MxopsCall {
  const uint8_t* numbers;
  int64_t numbers_size;
  const void* const* inputs;
  void* output;
  int64_t threads;
  int64_t preference;
};

#pragma GCC visibility push(default)

uint64_t mxops_engine_digest(const uint8_t* bytes, int64_t size);

// Fills in at most `*count` steps, and sets that to their number. The last one is the output.
const char* mxops_engine_describe(const MxopsProgram* program, MxopsStep* steps, int64_t* count);

// `steps` is null, or has room for all.
const char* mxops_engine_run(const MxopsProgram* program, const MxopsCall* call, MxopsStep* steps);

#pragma GCC visibility pop
}
