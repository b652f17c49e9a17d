// A row in mx.profiler. MXNet hides Custom nodes there, and adds rows only for those that it
// queues.
#pragma once

#include "host/errors.h"

namespace mxops {

// Times its own life, beside MXNet's operators.
class ProfiledSpan {
 public:
  explicit ProfiledSpan(const std::string& name) {
    static const ProfileHandle kDomain = [] {  // NOLINT(misc-misplaced-const)
      ProfileHandle domain = nullptr;
      check_call(MXProfileCreateDomain("operator", &domain));
      return domain;
    }();
    check_call(MXProfileCreateTask(kDomain, name.c_str(), &task_));
    MXProfileDurationStart(task_);
  }
  ProfiledSpan(const ProfiledSpan&) = delete;
  ProfiledSpan& operator=(const ProfiledSpan&) = delete;
  ~ProfiledSpan() {
    MXProfileDurationStop(task_);
    MXProfileDestroyHandle(task_);
  }

 private:
  ProfileHandle task_ = nullptr;
};

}  // namespace mxops
