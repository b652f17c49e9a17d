// MXNet cleans up only after a dmlc::Error. Any other exception can leave its engine waiting.
#pragma once

#include <dmlc/logging.h>
#include <mxnet/c_api.h>

#include <string>

namespace mxops {

// MXNet reports a thrown error in its own words, and a returned one as "Check failed".
inline void raise_if(const std::string& error) {
  if (!error.empty()) throw dmlc::Error(error);
}

inline void check_call(int status) {
  if (status != 0) throw dmlc::Error(MXGetLastError());
}

}  // namespace mxops
