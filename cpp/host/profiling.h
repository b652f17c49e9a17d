// A row in mx.profiler. MXNet hides Custom nodes there, and adds rows only for those that it
// queues.
#pragma once

#include "host/errors.h"

namespace mxops {

// Times its own life, beside MXNet's operators, while the profiler runs.
class ProfiledSpan {
 public:
  // Only the host patch can tell.
  static void follow(bool (*is_running)()) { profiler_runs = is_running; }

  ProfiledSpan(const char* prefix, const std::string& name) {
    if (profiler_runs == nullptr || !profiler_runs()) return;
    static const ProfileHandle kDomain = [] {  // NOLINT(misc-misplaced-const)
      ProfileHandle domain = nullptr;
      check_call(MXProfileCreateDomain("operator", &domain));
      return domain;
    }();
    check_call(MXProfileCreateTask(kDomain, (prefix + name).c_str(), &task_));
    MXProfileDurationStart(task_);
  }
  ProfiledSpan(const ProfiledSpan&) = delete;
  ProfiledSpan& operator=(const ProfiledSpan&) = delete;
  ~ProfiledSpan() {
    if (task_ == nullptr) return;
    MXProfileDurationStop(task_);
    MXProfileDestroyHandle(task_);
  }

 private:
  static inline bool (*profiler_runs)() = nullptr;
  ProfileHandle task_ = nullptr;
};

}  // namespace mxops
